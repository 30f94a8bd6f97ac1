"""Every setting, with its type and default. docs/configuration.md describes each one."""

from pathlib import Path
from typing import Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationInfo,
    field_validator,
)

from paceline.config.packing import PLAIN, KvBits
from paceline.config.values import (
    NODE_PORT,
    Bytes,
    ChatTemplate,
    File,
    Folder,
    KindName,
    Location,
    Many,
    Name,
    NodeAddress,
    Numeric,
    Origin,
    Stops,
    Switch,
    TemplateArguments,
)

FORMAT_VERSION = 1
PAIRED = ("draft_model", "draft_kind", "mmproj", "adapter")  # at the top level they go with `model` alone
AUTO = "auto"  # as a `draft_model`; it alone may stand for many models
NODE_KEY = "PACELINE_NODE_KEY"  # never in a file or a flag
UNNAMED_MODELS = "*"  # the section for the models that have none of their own
S = TypeVar("S", bound="Section")


class ConfigError(Exception):
    """A mistake that the user can put right. The message names the cause in one line."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _no_switch_for_a_number(cls, value: object, info: ValidationInfo) -> object:
        """pydantic would take `quantize = true` or `idle_unload_s = true` for 1."""
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and kind not in (bool, bool | None):
            raise ValueError("should be a number or a text, not true or false")
        return value

    def given(self) -> dict[str, object]:
        """The values that were set, as opposed to left at their defaults."""
        return {key: getattr(self, key) for key in self.model_fields_set}

    def part(self, kind: type[S]) -> S:
        """The values given here that `kind` also has."""
        return kind().model_copy(update={k: v for k, v in self.given().items() if k in kind.model_fields})

    def over(self, lower: Self) -> Self:
        """`lower`, with the values given here in place of its own."""
        return lower.model_copy(update=self.given())


class Defaults(Section):
    """What a request leaves unsaid. None is not set."""

    temperature: NonNegativeFloat | None = None
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: NonNegativeInt | None = None
    min_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    repetition_penalty: PositiveFloat | None = None
    repeat_last_n: int | None = Field(default=None, ge=-1, lt=2**31)  # the penalties' window; -1 is none
    max_tokens: PositiveInt | None = None
    enable_thinking: bool | None = None
    thinking_budget: NonNegativeInt | None = None
    preserve_thinking: bool | None = None
    chat_template_kwargs: TemplateArguments | None = None  # a request's own go over these, key by key
    priority: int | None = Field(default=None, ge=-1000, le=1000)
    system_prompt: str | None = None  # for a conversation that begins with no system message
    stop: Stops | None = None
    seed: int | None = Field(default=None, ge=-1, lt=2**64)  # -1 is a random one
    loop_guard: bool | None = None  # ends an answer that repeats itself; None is off
    sparse_prefill: bool | None = None  # it changes answers, so None is off
    sparse_prefill_keep: float | None = Field(default=None, gt=0, le=1)
    sparse_prefill_threshold: NonNegativeInt | None = Field(default=None, lt=2**31)


class ModelOptions(Defaults):
    """How a model is run: for all models at the top level, for one in its own section."""

    max_context: PositiveInt | None = None  # None is the model's own, shrunk to fit in memory
    chat_template: ChatTemplate | None = None  # a Jinja file or a name, in place of the checkpoint's
    max_parallel: PositiveInt = 8
    max_queue: NonNegativeInt = 64  # requests that may wait beyond `max_parallel`
    quantize: Numeric[Literal[4, 8]] | None = None
    kv_bits: Numeric[Literal[4, 8]] | None = None
    key_bits: Numeric[Literal[4, 5, 6, 8, 16]] | None = None  # this and the next override `kv_bits`
    value_bits: Numeric[Literal[4, 5, 6, 8, 16]] | None = None
    image_area: int = Field(default=2**21, ge=32 * 32, le=2**40)  # pixels that a larger image is shrunk to
    mmproj: Literal["none"] | File | None = None  # a GGUF model's vision tower; None is the one beside it
    adapter: Many[Folder] = ()  # LoRA adapters, each served under its folder's name
    draft_model: Many[Location] = ()
    draft_kind: KindName | None = None
    draft_tokens: Literal["auto"] | NonNegativeInt = "auto"
    draft_max_tokens: PositiveInt | None = None
    draft_min_probability: float = Field(default=0.0, ge=0, le=1)
    draft_quantize: Numeric[Literal[4, 8]] | None = None
    draft_causal: bool | None = None
    disable: Many[Switch] = ()
    deterministic: bool = False
    wired_memory: bool | None = None  # None is on wherever it applies
    threads: PositiveInt | None = None
    request_bytes: Bytes | None = None  # this and the next are sized from the budget when None
    prefix_cache_bytes: Bytes | None = None
    split: Literal["auto", "always", "never"] = "auto"  # over the nodes; "auto" is if it does not fit here
    idle_unload_s: NonNegativeFloat = 0  # 0 is never
    record_requests: bool = False  # for `paceline train`
    record_bytes: Bytes = 2**28
    learn: bool = False  # it keeps prompts and answers on disk
    learn_bytes: Bytes = 2**31

    @property
    def cache_bits(self) -> KvBits:
        """`kv_bits`, `key_bits` and `value_bits` together. Equal widths have one spelling."""
        keys, values = (own or self.kv_bits or PLAIN for own in (self.key_bits, self.value_bits))
        return (keys, values) if keys != values else None if keys == PLAIN else keys


class ModelSettings(ModelOptions):
    path: Location | None = None  # None when the section's name is a Hub id or a model found elsewhere
    aliases: Many[Name] = ()
    preload: bool = False
    pinned: bool = False


class Profile(Defaults):
    model: Name | None = None  # None is the default model
    chat_template: ChatTemplate | None = None


class Limits(Section):
    """On one request. Each is well above what coding agents send."""

    body_bytes: Bytes = 64 * 2**20
    nesting: int = Field(
        default=64, ge=8, le=200
    )  # parsers and templates recurse once or more for each level
    nodes: PositiveInt = 250_000  # arrays, objects and their keys, which take the most memory to parse
    values: PositiveInt = 5_000_000
    compile_s: float = Field(default=1, gt=0, le=50)  # of CPU time; a worker may take a minute to prepare
    messages: PositiveInt = 10_000
    tools: PositiveInt = 1024
    n: PositiveInt = 16
    images: NonNegativeInt = 32
    image_bytes: Bytes = 20 * 2**20
    image_pixels: PositiveInt = 50_000_000


class Recovery(Section):
    watchdog_s: PositiveFloat = 25  # silence from a worker that has work
    load_watchdog_s: PositiveFloat = 180  # silence from one that is loading
    quarantine_crashes: PositiveInt = 3
    quarantine_window_s: PositiveFloat = 3600
    request_crashes: PositiveInt = 3  # that a request may cause while running alone
    loop_crashes: PositiveInt = 6  # in a row, with no work done between them
    backoff_s: PositiveFloat = 2
    max_backoff_s: PositiveFloat = 60
    crash_reports: PositiveInt = 100  # kept on disk
    spare_worker: bool = True
    node_silence_s: PositiveFloat = 10  # after which a machine of a split model is lost
    node_wait_s: NonNegativeFloat = 60  # for one without which the model does not fit


class Settings(ModelOptions):
    version: Numeric[Literal[1]] = 1
    home: Folder = Field(default_factory=lambda: Path.home() / ".paceline")

    model: Location | None = None
    model_dir: Many[Folder] = ()
    serve_downloaded: bool = True  # all that is in the Hugging Face cache, on demand
    models: dict[Name, ModelSettings] = {}
    profiles: dict[Name, Profile] = {}
    memory_bytes: Bytes | None = None  # for all workers together; None is a share of the machine's
    load_wait_s: PositiveFloat = 600  # that a request waits for other models to make room
    disk_cache_dir: Folder | None = None  # None is `cache` under `home`
    disk_cache_bytes: Bytes = 2**33
    learn_idle_s: NonNegativeFloat = 5  # without a request, before training begins or goes on
    node: Many[NodeAddress] = ()  # other machines, which run `paceline node`
    node_host: Name = "127.0.0.1"  # this and the next are where that listens
    node_port: int = Field(default=NODE_PORT, ge=0, le=65535)

    host: Name = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)  # 0 is any free one
    api_key: SecretStr | None = Field(default=None, min_length=1)
    allowed_origins: Many[Origin] = ()
    allowed_hosts: Many[Name] = ()
    allow_remote_images: bool = False
    allow_code_execution: bool = False  # for benchmark jobs queued through the admin API
    response_store_bytes: Bytes = 2**27  # in memory, for `previous_response_id`
    keepalive_s: PositiveFloat = 10
    drain_s: NonNegativeFloat = 30
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    limits: Limits = Field(default_factory=Limits)
    recovery: Recovery = Field(default_factory=Recovery)

    _file: Path | None = None
    _from_outside: "Settings | None" = None

    @property
    def file(self) -> Path | None:
        """The config file that was read, for messages."""
        return self._file

    @property
    def is_preset(self) -> bool:
        """Whether the file is llama.cpp's, where one model's trouble stops no other."""
        return self._file is not None and self._file.suffix.lower() == ".ini"

    @property
    def from_outside(self) -> "Settings":
        """What flags and variables say."""
        return self._from_outside or self

    def read_from(self, file: Path, outside: "Settings") -> Self:
        self._file, self._from_outside = file, outside
        return self
