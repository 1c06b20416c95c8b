# A Slurm cluster. Within a job, with mpi4py built against the cluster's MPI and the files on a shared file system:
#
#     rail-afterburner run --models MODELS --apply SURVEY_DIRECTORY --out OUT \
#         --nprocess "$SLURM_NTASKS" --site pipelines/sites/slurm.yaml
#
# This was tested only on one machine, with a mock srun that starts mpiexec.

site:
  name: local
  # Some versions of Slurm do not propagate the job's --cpus-per-task to srun, so it is repeated here.
  mpi_command: srun -u --cpus-per-task={threads_per_process} -n
  # Match the job's --cpus-per-task. ceci does not define this key: in a pipeline file, omit it and write its value above.
  threads_per_process: 1
