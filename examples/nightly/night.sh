#!/usr/bin/env bash
# One night of the loop: night.sh DAY. It is safe to run again after a failure.
set -euo pipefail
day=$1 champion=models:/coupons@champion

# The server begins a new log when its file is moved away.
[ -e "decisions/$day.jsonl" ] || mv decisions.jsonl "decisions/$day.jsonl"

# A day joins the log only once it has been checked, so a bad one spoils no later night.
if [ ! -e "logs/$day.parquet" ]; then
    rm -f incoming.parquet
    offbeat join "decisions/$day.jsonl" "outcomes/$day.csv" --like $champion --out incoming.parquet
    offbeat inspect incoming.parquet --against $champion
    mv incoming.parquet "logs/$day.parquet"
fi

offbeat train --config job.yaml --holdout-after "$day" --init-from $champion \
    --out "runs/$day" --resume
offbeat promote "runs/$day" --to $champion --if-better --data logs || [ $? = 3 ]
offbeat cache prune --older-than 3d --max-size "${CACHE_SIZE:-20GB}"
