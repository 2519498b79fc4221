"""A plan as text."""

from typing import Any

from ripo_jax.cluster.hardware import GIB
from ripo_jax.planning.estimate import USABLE


def text(plan: dict[str, Any]) -> str:
    model = plan["model"]
    machines = plan["machines"]
    sampler = plan["sampler"]
    assumed = plan["assumed_tokens"]
    sizes = [
        f"Sampler: {sampler['replicas']} replicas of {sampler['tensor']} device(s), with {sampler['slots']} slots and "
        f"cache for {sampler['full_length_answers']} answers of full length"
    ]
    if (sharing := sampler["replicas_sharing_experts"]) > 1:
        sizes.append(f"  {sharing} replicas share one copy of the experts")
    active = model["active_parameters"]
    of_them = f" ({active / 1e9:.3g}B for each token)" if active < model["parameters"] else ""
    decoding = [
        f"  about {sampler['typical_answers']} answers are decoded at once",
        f"  a typical pass checks {sampler['proposals']} proposals an answer, and keeps about "
        f"{sampler['tokens_per_pass']:.2g} token(s), if they are right as often as in recorded maths answers",
    ]
    lines = [
        f"{model['path']}: {model['parameters'] / 1e9:.3g}B parameters{of_them}, computed in {model['dtype']}",
        f"{_machines(machines)}; mesh {_mesh(plan['mesh'])}",
        f"Attention: {plan['attention']['train']} for training, {plan['attention']['rollout']} for decoding",
        *plan["fallbacks"],
        "",
        *_memory(plan),
        "",
        *([] if plan["supervised"] else sizes),
        "Row lengths, with their recomputation: " + ", ".join(f"{n} {how}" for n, how in plan["row_lengths"].items()),
        f"Checkpoint: {plan['checkpoint_bytes'] / GIB:.3g} GiB",
        "",
        f"With prompts of {assumed['prompt']} tokens, and answers with a median of {assumed['median']} and a mean of "
        f"{assumed['mean']:.0f}:",
        *([] if plan["supervised"] else decoding),
        f"  {plan['padding_share']:.0%} of the update's rows is padding",
    ]
    if seconds := plan["least_seconds"]:
        phases = " and ".join(f"{value:.3g} s for the {phase}" for phase, value in seconds.items())
        lines.append(f"  a step takes at least {sum(seconds.values()):.3g} s: {phases}")
        lines += _run(plan["run"])
    more = "larger slices" if machines["slices"] > 1 else "more chips"
    suggested = _mesh(plan["suggested_mesh"]) if plan["suggested_mesh"] else None
    lines.append(f"  suggested mesh: {suggested or f'none fits with room to spare. Use {more}, or model.lora_rank'}")
    if seconds:
        lines.append("Times are lower bounds for these lengths, at the chips' peak speeds. A real run takes longer.")
    return "\n".join([*lines, "", _verdict(plan)])


def _machines(machines: dict[str, Any]) -> str:
    line = f"{machines['chips']} × {machines['name']}"
    if machines["slices"] > 1:
        line += f" in {machines['slices']} slices"
    if machines["devices"] != machines["chips"]:
        line += f", as {machines['devices']} devices"
    return f"{line}, {machines['per_host']} to a host"


def _run(run: dict[str, Any]) -> list[str]:
    hours = run["least_hours"]
    parts = f"{_rounded(hours['training'])} h for {run['steps']} steps"
    if run["eval_problems"]:
        evaluations = f"{run['evaluations']} evaluations of {run['eval_problems']} problems"
        parts += f" and {_rounded(hours['evaluation'])} h for {evaluations}"
    lines = [f"  the run takes at least {_rounded(run['least_chip_hours'])} chip-hours: {parts}"]
    if run["uncounted_epochs"]:
        lines.append("  that goes by steps and not by epochs, since the number of training problems is unknown")
    if run["uncounted_sources"]:
        lines.append(f"  that leaves out evaluation on {', '.join(run['uncounted_sources'])}, of unknown size")
    return lines


def _rounded(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}"


def _mesh(shape: dict[str, int]) -> str:
    return " ".join(f"{axis}={size}" for axis, size in shape.items())


def _memory(plan: dict[str, Any]) -> list[str]:
    phases = [plan["memory"]["resident"] | plan["memory"][phase] for phase in ("rollout", "update")]
    names = sorted(phases[0] | phases[1], key=lambda name: name == "activations")
    lines = [_row("GiB on a device", "rollout", "update")]
    lines += [_row(f"  {name}", *(phase.get(name) for phase in phases)) for name in names]
    lines.append(_row("  total", *plan["peaks"].values()))
    if plan["compiled"]:
        lines += ["", _row("From the compiler", "temporary", "total")]
        for name, program in plan["compiled"].items():
            failure = program.get("error")
            lines.append(
                f"  {name}: {failure}" if failure else _row(f"  {name}", program["temporaries"], program["peak"])
            )
    return lines


def _row(label: str, *cells: str | float | None) -> str:
    texts = [cell if isinstance(cell, str) else "" if cell is None else f"{cell / GIB:.2f}" for cell in cells]
    return (f"{label:<26}" + "".join(f"{text:>11}" for text in texts)).rstrip()


def _verdict(plan: dict[str, Any]) -> str:
    compiled = plan["compiled"]
    memory = plan["machines"]["memory"]
    peaks = [program.get("peak", float("inf")) for program in compiled.values()] if compiled else plan["peaks"].values()
    if not memory:
        return f"It needs about {max(peaks) / GIB:.3g} GiB for each device."
    room = f"{USABLE:.0%} of a device's {memory / GIB:.4g} GiB; the rest is for gaps between buffers"
    basis = "the compiler's figures" if compiled else "this estimate"
    return f"By {basis} it {'fits' if max(peaks) <= USABLE * memory else 'does NOT fit'} in {room}."
