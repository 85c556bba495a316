# Sourced by the job scripts in this folder.
#
#   GORGON           the program (default: the one on PATH, else the one that came with these scripts)
#   GORGON_LAUNCHER  srun (default) or mpirun
# shellcheck shell=bash disable=SC2034

scripts=$(dirname "${BASH_SOURCE[0]}")
if [[ -z ${GORGON:-} ]]; then
  GORGON=$(PATH=$PATH:$scripts/../../build:$scripts/../../../bin command -v gorgon) ||
    { echo "gorgon was not found; set GORGON to its path" >&2; exit 2; }
fi

case ${GORGON_LAUNCHER:-srun} in
  # srun does not inherit --cpus-per-task in all versions of Slurm.
  srun) launcher=(srun --mpi=pmix --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}") ;;
  # Bound to one core, rank 0 would have to share it with all of the server's threads.
  mpirun) launcher=(mpirun -np "$SLURM_NTASKS" --bind-to none) ;;
  *) echo "GORGON_LAUNCHER must be srun or mpirun" >&2; exit 2 ;;
esac

# The job may have ended already, and under `set -e` a failed kill would end the script.
warn_job() {
  local child
  kill -USR1 "$job" 2>/dev/null || true
  # Ubuntu 24.04's mpirun passes no signal on. One rank is enough, and this node's are its children.
  for child in $(pgrep -P "$job"); do
    ! grep -qsz ^OMPI_COMM_WORLD_RANK= "/proc/$child/environ" || kill -USR1 "$child" 2>/dev/null || true
  done
}

# launch ARGUMENT...: runs gorgon on all tasks, and sets `status` to its exit code, and `warned` if the
# script got SIGUSR1. Slurm's warning cannot reach mpirun's ranks by itself, so the scripts ask for it
# with --signal=B:USR1 and pass it on.
launch() {
  # Not local, since the traps outlast this function.
  interrupted=true warned=false
  "${launcher[@]}" "$GORGON" "$@" &
  job=$!
  trap 'warned=true interrupted=true; warn_job' USR1
  # Without this the script would die first, and leave mpirun's ranks behind.
  trap 'interrupted=true; warn_job' TERM
  while $interrupted; do
    interrupted=false status=0
    wait "$job" || status=$?
  done
}

# serve ARGUMENT...: serves a 70B model to the whole cluster, behind a token. Later flags win.
serve() {
  if [[ -z ${GORGON_TOKEN:-} && " $* " != *" --token"[-_]"file"[=\ ]* ]]; then
    GORGON_TOKEN=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')
    export GORGON_TOKEN
    (umask 077 && rm -f "gorgon-$SLURM_JOB_ID.token" && echo "$GORGON_TOKEN" >"gorgon-$SLURM_JOB_ID.token")
    echo "clients need the token in $PWD/gorgon-$SLURM_JOB_ID.token" >&2
  fi
  echo "rank 0 listens on $(hostname), once $PWD/gorgon-$SLURM_JOB_ID.json is there" >&2
  rm -f "gorgon-$SLURM_JOB_ID.json"
  launch serve --model meta-llama/Llama-3.1-70B-Instruct --device cuda \
    --grpc 0.0.0.0:50051 --ready-file "gorgon-$SLURM_JOB_ID.json" "$@"
  rm -f "gorgon-$SLURM_JOB_ID.json"
  return "$status"
}
