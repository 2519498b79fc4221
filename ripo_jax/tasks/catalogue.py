"""The sources that are known by name, each with its task and the answer format that its prompts ask for."""

import dataclasses

from ripo_jax.core.problem import AnswerFormat
from ripo_jax.tasks import countdown

BOX_INSTRUCTION = "Let's think step by step and output the final answer within \\boxed{}."


@dataclasses.dataclass(frozen=True)
class Known:
    repo: str = ""  # on the Hugging Face Hub; empty for those that are generated
    file: str = ""  # empty: the repository has one split, whose files are found by listing it
    rows: int | None = None  # a benchmark's size, since scores on another edition are not comparable
    answer_format: AnswerFormat = "boxed"
    instruction: str = BOX_INSTRUCTION
    task: str = "math"
    prompt_column: str = ""
    data_source: str = ""  # if set, only the rows with this in the column of that name


def _code(repo: str, file: str, rows: int | None = None, data_source: str = "") -> Known:
    return Known(repo, file, rows, instruction="", task="code", data_source=data_source)


def _search(repo: str, file: str, rows: int | None = None) -> Known:
    """Takes the bare question even where there is a prompt, so that training and evaluation share one instruction."""
    return Known(repo, file, rows, instruction="", task="search", prompt_column="question,prompt")


_OLYMPIAD = "OE_TO_maths_en_COMP"
_EURUS = "PRIME-RL/Eurus-2-RL-Data"
_FLASHRAG = "RUC-NLPIR/FlashRAG_datasets"

KNOWN = {
    "arithmetic": Known(answer_format="last_number", instruction=""),
    "arithmetic_test": Known(answer_format="last_number", instruction=""),
    "char_count": Known(instruction=""),
    "char_count_test": Known(instruction=""),
    **dict.fromkeys(countdown.SOURCES, Known(instruction="", task="countdown")),
    "dapo_math_17k": Known(
        "BytedTsinghua-SIA/DAPO-Math-17k", "data/dapo-math-17k.parquet", answer_format="answer_line", instruction=""
    ),
    "deepscaler": Known("agentica-org/DeepScaleR-Preview-Dataset", "deepscaler.json"),
    "gsm8k": Known("openai/gsm8k", "main/train-00000-of-00001.parquet"),
    "gsm8k_test": Known("openai/gsm8k", "main/test-00000-of-00001.parquet", 1319),
    "aime24": Known("HuggingFaceH4/aime_2024", rows=30),
    "aime25": Known("math-ai/aime25", "test.jsonl", 30),
    "amc23": Known("math-ai/amc23", rows=40),
    "amc83": Known("AI-MO/aimo-validation-amc", rows=83),
    "hmmt25": Known("MathArena/hmmt_feb_2025", "data/train-00000-of-00001.parquet", 30),
    "brumo25": Known("MathArena/brumo_2025", rows=30),
    "cmimc25": Known("MathArena/cmimc_2025", rows=40),
    "smt25": Known("MathArena/smt_2025", rows=53),
    "math500": Known("HuggingFaceH4/MATH-500", "test.jsonl", 500),
    "minerva": Known("math-ai/minervamath", "test.jsonl", 272),
    "olympiad_bench": Known("Hothan/OlympiadBench", f"OlympiadBench/{_OLYMPIAD}/{_OLYMPIAD}.parquet", 674),
    "eurus2_code": _code(_EURUS, "train.parquet"),
    "codeforces": _code(_EURUS, "validation.parquet", data_source="codeforces"),
    "codecontests": _code(_EURUS, "validation.parquet", data_source="codecontests"),
    "taco": _code(_EURUS, "validation.parquet", data_source="taco"),
    "apps": _code(_EURUS, "validation.parquet", data_source="apps"),
    "codecontests_test": _code("deepmind/code_contests", "data/test-00000-of-00001-9c49eeff30aacaa8.parquet", 165),
    "taco_test": _code("BAAI/TACO", "ALL/test-00000-of-00001.parquet", 1000),
    "apps_test": _code("codeparrot/apps", "test.jsonl", 5000),
    "humaneval": _code("openai/openai_humaneval", "openai_humaneval/test-00000-of-00001.parquet", 164),
    "mbpp": _code("google-research-datasets/mbpp", "full/test-00000-of-00001.parquet", 500),
    "nq_hotpotqa": _search("PeterJinGo/nq_hotpotqa_train", "train.parquet"),
    "nq": _search(_FLASHRAG, "nq/test.jsonl", 3610),
    "triviaqa": _search(_FLASHRAG, "triviaqa/test.jsonl", 11313),
    "popqa": _search(_FLASHRAG, "popqa/test.jsonl", 14267),
    "hotpotqa": _search(_FLASHRAG, "hotpotqa/dev.jsonl", 7405),
    "2wikimultihopqa": _search(_FLASHRAG, "2wikimultihopqa/dev.jsonl", 12576),
    "musique": _search(_FLASHRAG, "musique/dev.jsonl", 2417),
    "bamboogle": _search(_FLASHRAG, "bamboogle/test.jsonl", 125),
}
