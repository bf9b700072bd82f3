"""The matrix: one row for each generated checkpoint."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    checkpoint: str
    video: bool = False
    layout: bool = False
    """Some of an image's rows are newlines or separators."""
    tiled: bool = True
    """A large image is split into tiles that are encoded independently."""
    mrope: bool = False
    gaps: bool = True
    """Survivors can keep their positions."""
    cautious_merges: bool = True
    """Generated position embeddings can keep all rows further apart than that rule allows."""
    hired: bool = False
    sparse_picture: str = "spot"
    """One of which some can be skipped. OneVision mixes the tiles of a large one."""
    quick: bool = False
    """Runs in `make test`."""


FAMILIES = [
    Family("internvl", video=True, hired=True, quick=True),
    Family("llava", tiled=False, hired=True),
    Family("idefics3", quick=True),
    Family("internvl-phi3", hired=True),
    Family("internvl-internlm2", hired=True),
    Family("internvl-internlm2.5", hired=True),
    Family("internvl-llama3", hired=True),
    Family("internvl-hf", video=True, hired=True),
    Family("smolvlm"),
    Family("llava-interleave", tiled=False, cautious_merges=False),
    Family("llava-next", layout=True, hired=True, quick=True),
    Family("llava-onevision", video=True, layout=True, sparse_picture="small spot"),
    Family("phi3v", layout=True, gaps=False, hired=True),
    Family("qwen2-vl", video=True, tiled=False, mrope=True),
    Family("qwen2.5-vl", video=True, tiled=False, mrope=True),
    Family("qwen3-vl", video=True, tiled=False, mrope=True, quick=True),
]
