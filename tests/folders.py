"""Folders of runs, written from literal rows."""

import json
import statistics


def write(folder, seed=0, metrics=(), evaluations=(), rollouts=None, facts=None, **sections):
    """`metrics=None` is a folder in which a model was only evaluated. `rollouts` maps a step to its rows."""
    config = {"seed": seed, "steps": 3, "model": {"path": "org/base"}, "objective": {"name": "ripo"}} | sections
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"format_version": 1, "config": config, **(facts or {})}))
    files = {f"rollouts/{step}.jsonl": rows for step, rows in (rollouts or {}).items()}
    for name, rows in (files | {"metrics.jsonl": metrics, "eval.jsonl": evaluations or None}).items():
        if rows is not None:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def steps(**columns):
    """Rows of metrics from step 1."""
    rows = zip(*columns.values(), strict=True)
    return [{"step": step, **dict(zip(columns, values, strict=True))} for step, values in enumerate(rows, 1)]


def evaluation(step, scores, source="aime", fingerprint="same", pass_at=None, **settings):
    settings, average = {"samples": 4, "temperature": 1.0} | settings, statistics.fmean(scores)
    pass_at = pass_at or {"1": average}
    return {
        "step": step,
        "source": source,
        "samples": settings["samples"],
        "avg": average,
        "pass_at": pass_at,
        "pass_at_interval": {k: [value / 2, value] for k, value in pass_at.items()},
        "scores": scores,
        "fingerprint": fingerprint,
        "settings": settings,
    }


def group(number, rewards, response="an answer", prompt="a problem", answer="7"):
    common = {"group": number, "prompt": prompt, "response": response, "answer": answer, "status": "graded"}
    return [common | {"reward": reward, "length": 5, "finished": True, "kept": True} for reward in rewards]
