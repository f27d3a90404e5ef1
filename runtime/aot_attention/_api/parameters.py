"""The annotations that several functions share. Each gives a parameter's type, kind and axes."""

from typing import Annotated, TypeAlias

from .kinds import Fixed, Hint, Integer, Reads, Real, Scratch, Writes
from .types import Array

Queries: TypeAlias = Annotated[Array, Reads("*rows heads dim")]
Keys: TypeAlias = Annotated[Array, Reads("*keys kv_heads dim")]
Values: TypeAlias = Annotated[Array, Reads("*keys kv_heads value_dim")]

# These say where each sequence's tokens lie.
PerSequence: TypeAlias = Annotated[Array, Reads("*sequence")]
CuSeqlens: TypeAlias = Annotated[Array, Reads("sequences+1")]
PageTable: TypeAlias = Annotated[Array, Reads("*cache_row max_pages")]
MaxSeqlen: TypeAlias = Annotated[int, Hint()]
BlockIndices: TypeAlias = Annotated[Array, Reads("*rows kv_heads slots")]
BlockCounts: TypeAlias = Annotated[Array, Reads("*rows kv_heads")]

# These change the scores.
Scale: TypeAlias = Annotated[float, Real()]
Softcap: TypeAlias = Annotated[float, Real("positive")]
Bias: TypeAlias = Annotated[Array, Reads("batch heads seqlen seqlen_k", broadcast=True)]
AlibiSlopes: TypeAlias = Annotated[Array, Reads("*sequence heads", broadcast=True)]
Sinks: TypeAlias = Annotated[Array, Reads("heads")]
PER_KV_HEAD = Reads("*sequence kv_heads", broadcast=True)
Descale: TypeAlias = Annotated[float | Array, PER_KV_HEAD, Real()]

# These hide keys, or drop their weights.
KeyRanges: TypeAlias = Annotated[Array, Reads("*rows start_end", broadcast=True)]
BlockMask: TypeAlias = Annotated[Array, Reads("batch heads row_blocks key_blocks", broadcast=True)]
Dropout: TypeAlias = Annotated[float, Fixed()]
Seed: TypeAlias = Annotated[int | Array, Reads("words"), Integer("uint64")]

# A forward pass writes these.
Out: TypeAlias = Annotated[Array, Writes("*rows heads value_dim")]
LSE = Writes("*batch heads *row", "float32")
Lse: TypeAlias = Annotated[Array, LSE]
Workspace: TypeAlias = Annotated[Array, Scratch()]

# A backward pass reads those results and their gradients, and writes its inputs' gradients.
LikeOut: TypeAlias = Annotated[Array, Reads("*rows heads value_dim")]
LikeLse: TypeAlias = Annotated[Array, Reads("*batch heads *row")]
Gradient: TypeAlias = Annotated[Array, Writes()]
