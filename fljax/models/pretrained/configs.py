"""What fljax reads of a pretrained model's JSON files. A value that it cannot honour is refused by its key."""

from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, RootModel, model_validator

from fljax.options import Count, Index, Positive

ActivationName = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu"]

RESNETS = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}
"""The blocks of each stage, and whether they are bottlenecks."""


class Images(BaseModel):
    input_size: tuple[Literal[3], Count, Count]
    mean: tuple[float, float, float]
    std: tuple[Positive, Positive, Positive]


class ResNetArguments(BaseModel):
    """Those of timm's constructor. The head is replaced, nothing is dropped out, and the weights tell the widths."""

    model_config = ConfigDict(extra="forbid")

    layers: tuple[Count, Count, Count, Count] | None = None
    in_chans: Literal[3] = 3
    global_pool: Literal["avg", ""] = "avg"
    output_stride: Literal[32] = 32
    cardinality: Literal[1] = 1
    stem_type: Literal[""] = ""
    replace_stem_pool: Literal[False] = False
    block_reduce_first: Literal[1] = 1
    down_kernel_size: Literal[1] = 1
    avg_down: Literal[False] = False
    act_layer: Literal["relu"] = "relu"
    norm_layer: Literal["batchnorm", "batchnorm2d"] = "batchnorm2d"
    aa_layer: None = None
    block_args: None = None
    num_classes: object = None
    channels: object = None
    base_width: object = None
    stem_width: object = None
    zero_init_last: object = None
    drop_rate: object = None
    drop_path_rate: object = None
    drop_block_rate: object = None


class ResNetConfig(BaseModel):
    """timm's."""

    fits: ClassVar = ("images",)

    architecture: str
    pretrained_cfg: Images
    global_pool: Literal["avg"] = "avg"
    model_args: ResNetArguments | None = None


class TransformerConfig(BaseModel):
    """With the keys that most families use."""

    biased: ClassVar[bool] = True
    """Whether every dense layer has a bias."""

    width: Count = Field(alias="hidden_size")
    inner: Count | None = Field(alias="intermediate_size")
    layers: Count = Field(alias="num_hidden_layers")
    heads: Count = Field(alias="num_attention_heads")
    eps: Positive = Field(default=1e-12, alias="layer_norm_eps")
    activation: ActivationName = Field(default="gelu", alias="hidden_act")


class VitConfig(TransformerConfig):
    fits: ClassVar = ("images",)

    image_size: Count = 224
    patch_size: Count = 16
    num_channels: Literal[3] = 3
    qkv_bias: Literal[True] = True


class ImageProcessing(BaseModel):
    """How Transformers prepares a ViT's images."""

    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    do_normalize: Literal[True] = True
    do_rescale: Literal[True] = True


class TextConfig(TransformerConfig):
    fits: ClassVar[tuple[str, ...]] = ("text",)

    vocab_size: Count
    places: Count = Field(alias="max_position_embeddings")

    @property
    def first_position(self) -> int:
        return 0

    @property
    def positions(self) -> int:
        """The most tokens that it reads."""
        return self.places - self.first_position


class BertConfig(TextConfig):
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False


class RobertaConfig(BertConfig):
    pad_token_id: Index = 1

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1


class DistilBertConfig(TextConfig):
    width: Count = Field(alias="dim")
    inner: Count = Field(alias="hidden_dim")
    layers: Count = Field(alias="n_layers")
    heads: Count = Field(alias="n_heads")
    activation: ActivationName = "gelu"


class Gpt2Config(TextConfig):
    fits = ("text", "next_token")

    width: Count = Field(alias="n_embd")
    inner: Count | None = Field(default=None, alias="n_inner")
    layers: Count = Field(alias="n_layer")
    heads: Count = Field(alias="n_head")
    places: Count = Field(alias="n_positions")
    eps: Positive = Field(default=1e-5, alias="layer_norm_epsilon")
    activation: ActivationName = Field(default="gelu_new", alias="activation_function")
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False
    tie_word_embeddings: Literal[True] = True


class Rotation(BaseModel):
    rope_type: Literal["default"] = "default"
    rope_theta: Positive | None = None


class LlamaConfig(TextConfig):
    """Also Qwen2's, which adds some biases."""

    fits, biased = ("text", "next_token"), False

    eps: Positive = Field(default=1e-6, alias="rms_norm_eps")
    activation: ActivationName = Field(default="silu", alias="hidden_act")
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    rope_theta: Positive = 10_000
    rope_parameters: Rotation = Rotation()
    rope_scaling: None = None
    rope_interleaved: Literal[False] = False
    use_sliding_window: Literal[False] = False
    tie_word_embeddings: bool = False

    @property
    def head_size(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def shared_width(self) -> int:
        """That of the keys, and of the values."""
        return self.head_size * (self.num_key_value_heads or self.heads)

    @property
    def base(self) -> float:
        return self.rope_parameters.rope_theta or self.rope_theta


Config = ResNetConfig | VitConfig | TextConfig
ARCHITECTURES: dict[str, type[Config]] = {
    **dict.fromkeys(RESNETS, ResNetConfig),
    "vit": VitConfig,
    "bert": BertConfig,
    "distilbert": DistilBertConfig,
    "roberta": RobertaConfig,
    "xlm-roberta": RobertaConfig,
    "gpt2": Gpt2Config,
    "llama": LlamaConfig,
    "qwen2": LlamaConfig,
}
"""By timm's `architecture`, or by the `model_type` of Transformers."""


class Architecture(BaseModel):
    architecture: str | None = None
    model_type: str | None = None


class Pooling(BaseModel):
    """How Sentence Transformers makes one vector of a text's states."""

    first: bool = Field(default=False, alias="pooling_mode_cls_token")
    mean: bool = Field(default=True, alias="pooling_mode_mean_tokens")
    pooling_mode: Literal["mean", "cls"] | None = None
    pooling_mode_max_tokens: Literal[False] = False
    pooling_mode_mean_sqrt_len_tokens: Literal[False] = False
    pooling_mode_weightedmean_tokens: Literal[False] = False
    pooling_mode_lasttoken: Literal[False] = False

    @model_validator(mode="after")
    def _one_mode(self) -> "Pooling":
        if self.pooling_mode is None and self.first == self.mean:
            raise ValueError("it must pool by either the mean or the first token")
        return self

    @property
    def first_token(self) -> bool:
        return self.pooling_mode == "cls" if self.pooling_mode else self.first


class _Truncation(BaseModel):
    max_length: Count | None = None


class _Processing(BaseModel):
    text: _Truncation = _Truncation()
    common: _Truncation = _Truncation()


class Sentences(BaseModel):
    """How Sentence Transformers prepares a text. Recent versions leave the limit to `TokenizerConfig`."""

    max_seq_length: Count | None = None
    do_lower_case: bool | None = False
    processing_kwargs: _Processing = _Processing()

    @property
    def max_length(self) -> int | None:
        return self.processing_kwargs.text.max_length or self.processing_kwargs.common.max_length or self.max_seq_length


class TokenizerConfig(BaseModel):
    model_max_length: Annotated[float, Field(ge=1)] | None = None
    """Transformers writes 1e30 for no limit."""


class Encoding(BaseModel):
    """What Sentence Transformers does around its modules."""

    default_prompt_name: None = None
    truncate_dim: None = None


class Module(BaseModel):
    path: str
    type: str

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


class Modules(RootModel[list[Module]]):
    """The steps of a model of Sentence Transformers. The new head standardises, so `Normalize` changes nothing."""

    @model_validator(mode="after")
    def _known(self) -> "Modules":
        for module in self.root:
            if module.kind not in ("Transformer", "Pooling", "Normalize"):
                raise ValueError(
                    f"it has a {module.kind} module, and fljax runs only Transformer, Pooling and Normalize. Choose "
                    "another model, or take the module out of this file to do without it"
                )
        return self
