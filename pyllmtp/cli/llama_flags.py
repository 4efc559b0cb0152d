"""llama-server's flags, except those of our options. A test checks that none is missing.

Each one works, or is ignored with a note because it cannot change an answer, or is refused.
"""

from typing import Any, NamedTuple

from pyllmtp.cli.flags import listed


class Works(NamedTuple):
    flags: str
    help: str
    how: dict[str, Any]  # for argparse


class Ignored(NamedTuple):
    switches: str  # the flags that take no value
    with_values: str
    note: str


class Refused(NamedTuple):
    flags: str
    remedy: str


def _sets(name: str, value: object) -> dict[str, Any]:
    return {"dest": name, "action": "store_const", "const": value}


def _scaled_adapters(text: str) -> list[tuple[str, float]]:
    parts = (entry.rpartition(":") for entry in listed(text))
    return [(path, float(scale)) for path, _, scale in parts]


WORKS = [
    Works("-hff --hf-file", "The model's file in the -hf repository.", {"metavar": "FILE"}),
    Works("-hft --hf-token", "A token for Hugging Face, as in HF_TOKEN.", {"metavar": "TOKEN"}),
    Works("--mmap", "--load-mode mmap.", _sets("mmap", True)),
    Works("--no-mmap", "--load-mode none.", _sets("mmap", False)),
    Works("--mlock", "Keep the weights in memory.", _sets("mlock", True)),
    Works("-nr", "--no-repack.", _sets("repack", False)),
    Works("-nkvo", "--no-kv-offload.", _sets("offload_kqv", False)),
    Works("-no-kvu", "--no-kv-unified.", _sets("kv_unified", False)),
    Works(
        "--draft --draft-n --draft-max", "--spec-draft-n-max.", {"dest": "n_max", "metavar": "N"}
    ),
    Works("--models-memory-margin", "--fit-target.", {"dest": "fit_target", "metavar": "MIB"}),
    Works("--mmproj-offload", "The projector follows the model.", _sets("mmproj_device", None)),
    Works("--no-mmproj-offload", "--mmproj-device none.", _sets("mmproj_device", "none")),
    Works("--video-ffmpeg-dir", "The folder of ffmpeg and ffprobe.", {"metavar": "FOLDER"}),
    Works("--rerank --reranking", "--pooling rank.", _sets("pooling", "rank")),
    Works(
        "--lora-scaled",
        "LoRA adapters with their scales.",
        {"dest": "lora", "action": "extend", "type": _scaled_adapters, "metavar": "FILE:SCALE"},
    ),
    Works("--lora-init-without-apply", "Start with all scales at 0.", _sets("lora_off", True)),
    Works("-rea --reasoning", "Sets enable_thinking.", {"choices": ["on", "off", "auto"]}),
    Works("--reasoning-preserve", "Keep past reasoning in the prompt.", _sets("preserves", True)),
    Works("--no-reasoning-preserve", "Drop past reasoning.", _sets("preserves", False)),
    Works("--prefill-assistant", "Continue a last assistant message.", _sets("prefills", True)),
    Works("--no-prefill-assistant", "Answer after it instead.", _sets("prefills", False)),
    Works("--list-devices", "Print the devices, and exit.", _sets("list_devices", True)),
    Works("--log-file", "Write the log here too.", {"metavar": "FILE"}),
    Works("--log-disable", "Log only errors.", _sets("is_quiet", True)),
    Works("--log-verbose", "-v.", _sets("verbose", True)),
    Works("--log-timestamps", "Start each log line with the time.", _sets("timestamps", True)),
    Works("--no-log-timestamps", "Do not.", _sets("timestamps", False)),
]

_NGRAM_SETTINGS = [
    f"--spec-ngram-{kind}{setting}"
    for kind in ("", "simple-", "map-k-", "map-k4v-")
    for setting in ("size-n", "size-m", "min-hits")
]
IGNORED = [
    Ignored(
        """--metrics -cb --cont-batching --mmproj-auto --no-context-shift --warmup --spec-default
        --cache-idle-slots --no-skip-chat-parsing -no-ag --no-agent --no-ui-mcp-proxy
        --no-webui-mcp-proxy --no-log-jsonl --no-log-prefix --no-perf -e
        --escape""",
        "",
        "This is already the default.",
    ),
    Ignored(
        "",
        """-C --cpu-mask -Cr --cpu-range --cpu-strict --prio --poll -Cb --cpu-mask-batch -Crb
        --cpu-range-batch --cpu-strict-batch --prio-batch --poll-batch""",
        "To pin the threads or set their priority, start pyllmtp with taskset or nice.",
    ),
    Ignored(
        "",
        """--spec-draft-threads -td --threads-draft --spec-draft-threads-batch -tbd
        --threads-batch-draft --spec-draft-cpu-mask -Cd --cpu-mask-draft --spec-draft-cpu-range -Crd
        --cpu-range-draft --spec-draft-cpu-strict --cpu-strict-draft --spec-draft-prio --prio-draft
        --spec-draft-poll --poll-draft --spec-draft-cpu-mask-batch -Cbd --cpu-mask-batch-draft
        --spec-draft-cpu-strict-batch --cpu-strict-batch-draft --spec-draft-prio-batch
        --prio-batch-draft --spec-draft-poll-batch --poll-batch-draft --spec-draft-n-ubatch""",
        "A drafter shares the model's threads, and has a batch size of its own.",
    ),
    Ignored(
        "",
        """--spec-draft-override-tensor -otd --override-tensor-draft --spec-draft-n-cpu-moe
        --spec-draft-ncmoe -ncmoed --n-cpu-moe-draft""",
        "Place a drafter with -devd, -ngld and -cmoed.",
    ),
    Ignored(
        "",
        """--spec-draft-n-min --draft-min --draft-n-min --spec-draft-p-split --draft-p-split
        --spec-draft-sampling --spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match
        -lcs --lookup-cache-static -lcd --lookup-cache-dynamic """
        + " ".join(_NGRAM_SETTINGS),
        "The source and the length of each draft are chosen from measured costs.",
    ),
    Ignored(
        "-bs --backend-sampling --spec-draft-backend-sampling --no-spec-draft-backend-sampling",
        "",
        "Logits stay on a GPU wherever that gives the same token.",
    ),
    Ignored(
        "--swa-full --no-cache-idle-slots",
        "--cache-reuse -cms --checkpoint-min-step -sps --slot-prompt-similarity",
        "The prefix cache places its own checkpoints, and picks the slot.",
    ),
    Ignored(
        "--no-host --no-warmup -nocb --no-cont-batching --perf",
        "--mtmd-batch-max-tokens",
        "It affects only speed and memory, and pyllmtp keeps its own choice.",
    ),
    Ignored("", "--keep", "The context never shifts."),
    Ignored("", "--adaptive-decay", "There is no adaptive-p sampler."),
    Ignored(
        "--log-jsonl --log-prefix",
        "--log-colors -lv --verbosity --log-verbosity --log-prompts-dir",
        "The log is plain text with no prompts. -v adds llama.cpp's.",
    ),
    Ignored("--no-escape", "", "Only --dry-sequence-breaker reads escapes."),
    Ignored(
        "--cors-credentials --no-cors-credentials",
        "--cors-methods --cors-headers",
        "An allowed origin may use any method and header, and no cookies.",
    ),
    Ignored(
        "--props",
        """-to --timeout --threads-http --ui-config --webui-config --ui-config-file
        --webui-config-file""",
        "This server has no such setting.",
    ),
]

REFUSED = [
    Refused("--context-shift", "The context never shifts. Raise -c, or shorten the history."),
    Refused(
        """--tools --tools-runtime --allow-unauthenticated-tools --mcp-servers-config
        --mcp-servers-json -ag --agent --ui-mcp-proxy --webui-mcp-proxy
        --ui-mcp-proxy-allow-private-urls""",
        "The server runs no tools and is no proxy. Use an agent such as OpenCode.",
    ),
    Refused("--connect --connect-code", "The server opens no tunnel. Use one of your own."),
    Refused(
        "--media-path --media-allow-private-urls",
        "The server reads no file and fetches no URL for a request. Send media as data URLs.",
    ),
    Refused(
        "-mu --model-url -dr --docker-repo -mmu --mmproj-url",
        "Download the file and give its path, or name a repository with -hf.",
    ),
    Refused(
        """--embd-gemma-default --fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default
        --fim-qwen-7b-spec --fim-qwen-14b-spec --fim-qwen-30b-default --gpt-oss-20b-default
        --gpt-oss-120b-default --vision-gemma-4b-default --vision-gemma-12b-default""",
        "There are no presets. Name the model with -hf.",
    ),
    Refused("--ple --shard", "Keep all the shards in one folder, and give the first."),
    Refused(
        "--control-vector --control-vector-scaled --control-vector-layer-range",
        "There are no control vectors. Use --lora, or llama-server.",
    ),
    Refused("--adaptive-target", "There is no adaptive-p sampler. Use --min-p or --mirostat."),
    Refused("--spec-synth-len --spec-synth-rates", "Measure real drafts with `pyllmtp bench`."),
    Refused("-sp --special", "To see every token, ask /completion for return_tokens."),
    Refused("--skip-chat-parsing", "Use --reasoning-format none, or /completion."),
    Refused("--tts-lang --tts-voice", "pyllmtp writes only text. Use llama-server for speech."),
    Refused("-cl --cache-list", "Run `hf cache ls`."),
    Refused("--completion-bash", "There is no completion script."),
]

# The variables whose name is not their flag's.
VARIABLES = {
    "BATCH": "--batch-size",
    "UBATCH": "--ubatch-size",
    "ROPE_SCALING_TYPE": "--rope-scaling",
    "SPEC_DRAFT_HF_REPO": "--model-draft",
    "SPEC_DRAFT_CACHE_TYPE_K": "--cache-type-k-draft",
    "SPEC_DRAFT_CACHE_TYPE_V": "--cache-type-v-draft",
    "CHECKPOINT_MIN_SPACING_NT": "--checkpoint-min-step",
    "STATIC_PATH": "--path",
    "ENDPOINT_METRICS": "--metrics",
    "ENDPOINT_PROPS": "--props",
    "ENDPOINT_SLOTS": "--slots",
    "THINK": "--reasoning-format",
    "THINK_BUDGET": "--reasoning-budget",
    "THINK_BUDGET_MESSAGE": "--reasoning-budget-message",
}
