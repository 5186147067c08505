#!/usr/bin/env bash
# quantize.sh SRC OUT N [quantize's options] [-- merge's options]
#
# Submits a job array that makes N parts, and a job that merges and gates them. Prints that job's id.
# Every node must see SRC, OUT's folder and denforge ($DENFORGE, or else the one on the path).
# sbatch's own variables choose the resources: SBATCH_PARTITION, SBATCH_GRES, SBATCH_TIMELIMIT and so on.
# After a failure, submit the same line again: finished parts are kept, and the others resume.
set -euo pipefail

case ${1:-} in
--in-array)
    folder=$2 extension=$3 count=$4
    shift 4
    part=$folder/$SLURM_ARRAY_TASK_ID.$extension
    [ -e "$part" ] || exec "$DENFORGE" quantize "$@" -o "$part" --part "$SLURM_ARRAY_TASK_ID/$count"
    exit
    ;;
--in-merge)
    folder=$2 extension=$3
    shift 3
    "$DENFORGE" merge "$folder"/*."$extension" "$@"
    rm -- "$folder"/*."$extension"
    exit
    ;;
esac

if [ $# -lt 3 ] || ! [[ $3 =~ ^[1-9][0-9]*$ && $2 =~ \.(gguf|den)$ ]]; then
    echo "usage: $0 SRC OUT.gguf|OUT.den N [quantize's options] [-- merge's options]" >&2
    exit 2
fi
source=$1 output=$2 count=$3 extension=${2##*.} options=()
shift 3
while [ $# -gt 0 ] && [ "$1" != -- ]; do
    options+=("$1")
    shift
done
[ $# -eq 0 ] || shift
if ! DENFORGE=$(command -v "${DENFORGE:-denforge}"); then
    echo "$0: denforge was not found; put it on the path, or set DENFORGE" >&2
    exit 2
fi
export DENFORGE

# What would be refused should not wait in the queue first. A size to meet makes even a dry run long.
if ! [[ " ${options[*]}" =~ \ --(bits|target-size) ]]; then
    "$DENFORGE" quantize "$source" -o "$output" "${options[@]}" --part "1/$count" --dry-run >/dev/null
fi
if [ -e "$output" ] && ! [[ " $* " = *" --force "* ]]; then
    echo "$output: already exists; add -- --force to replace it" >&2
    exit 2
fi

# Other arguments get another folder, so that their parts never meet.
folder=$output.parts-$(printf '%s\0' "$source" "$count" "${options[@]}" | cksum | cut -d' ' -f1)
mkdir -p -- "$folder"
logs=${folder//%/%%}
array=$(sbatch --parsable --job-name=denforge-part --array="1-$count" --requeue --output="$logs/%a.log" \
    "$0" --in-array "$folder" "$extension" "$count" "$source" "${options[@]}")
sbatch --parsable --job-name=denforge-merge --dependency="afterok:${array%%;*}" --kill-on-invalid-dep=yes \
    --requeue --output="$logs/merge.log" "$0" --in-merge "$folder" "$extension" -o "$output" "$@"
echo "The logs go to $folder" >&2
