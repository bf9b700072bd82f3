"""`vllm-tofu compairs`: a model-labelled reconstruction of the paper's ComPairs benchmark."""

import argparse
import asyncio
import json
import os
from pathlib import Path

from vllm_tofu.errors import TofuError
from vllm_tofu.tools.cli.arguments import add_server_arguments, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("abo", type=Path, help="Amazon Berkeley Objects, unpacked: it holds listings/ and images/")
    add(
        "-o",
        "--output",
        type=Path,
        default=Path("compairs"),
        metavar="DIR",
        help="where questions.jsonl goes; the same folder resumes (%(default)s)",
    )
    add_server_arguments(parser)
    add("--types", type=positive, default=88, metavar="N", help="product types (%(default)s)")
    add("--pairs", type=positive, default=1, metavar="N", help="pairs of each type (%(default)s)")
    add("--seed", type=int, default=0, help="chooses the types and the pairs (%(default)s)")
    add("--encoder", default="FacebookAI/roberta-large", help="for BERTScore (%(default)s)")
    add("--layer", type=positive, metavar="N", help="of the encoder (BERTScore's choice for it)")


def run(args: argparse.Namespace) -> None:
    from vllm_tofu.measure.client import connect
    from vllm_tofu.measure.journal import open_journal, write_jsonl, write_whole
    from vllm_tofu.tools.compairs.abo import load_products
    from vllm_tofu.tools.compairs.pairs import Pair, choose_pairs
    from vllm_tofu.tools.compairs.similarity import BertScore, Score
    from vllm_tofu.tools.compairs.writer import CREDIT, Labels, compare, questions_of

    # Outside the event loop, which would hold Ctrl-C back until this work had ended.
    products = load_products(args.abo)
    with open_journal(args.output / "scores.jsonl", Score) as scores:
        similarity = BertScore(args.encoder, args.layer, scores)
        pairs = choose_pairs(products, similarity, args.types, args.pairs, args.seed)
    if not pairs:
        raise TofuError(f"{args.abo}: no similar pair among its {len(products)} usable products")

    async def label() -> tuple[str, dict[Pair, Labels]]:
        async with connect(args.url, args.model) as client:
            with open_journal(args.output / "labels.jsonl", Labels) as journal:
                return client.model, await compare(client, pairs, journal)

    writer, labelled = asyncio.run(label())
    images = Path(os.path.relpath((args.abo / "images/original").resolve(), args.output.resolve()))
    questions = [q for pair in pairs for q in questions_of(pair, labelled[pair], images)]
    settings = {key: getattr(args, key) for key in ("types", "pairs", "seed", "encoder", "layer")}
    needed = sorted({path for pair in pairs for path in pair.first.images + pair.second.images})
    credit = CREDIT.format(settings=json.dumps(settings | {"writer": writer}))
    write_whole(args.output / "README.md", credit)
    write_whole(args.output / "images.txt", "".join(f"images/original/{p}\n" for p in needed))
    write_jsonl(args.output / "questions.jsonl", questions)
    print(
        f"{args.output / 'questions.jsonl'}: {len(questions)} model-labelled questions on "
        f"{len(pairs)} pairs of {len({pair.first.type for pair in pairs})} product types"
    )
    if errors := [labels.error for labels in labelled.values() if labels.error]:
        raise TofuError(f"pairs with no questions: {len(errors)} ({errors[0]}); run again to retry")
