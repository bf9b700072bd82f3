import json

import numpy
import pytest

from tests.evaluation.layouts import listing, phrases, write_abo
from tests.evaluation.mock_server import completion
from tests.evaluation.runs import read_lines
from vllm_tofu.errors import TofuError
from vllm_tofu.measure.journal import open_journal
from vllm_tofu.measure.questions import load_questions
from vllm_tofu.tools.cli import main
from vllm_tofu.tools.compairs.abo import Product, load_products
from vllm_tofu.tools.compairs.pairs import TRIES_PER_PAIR, choose_pairs
from vllm_tofu.tools.compairs.similarity import BertScore, Score


def products(kind, count):
    return [Product(f"{kind}{n}", kind, f"{kind} {n}", (f"{kind}{n}.jpg",)) for n in range(count)]


def test_keeps_products_with_english_prose_and_three_images(tmp_path):
    described = phrases("<p>Seats <b>two</b> &amp; folds</p>") + phrases("Again", language="en_GB")
    listings = [
        listing("kept", images=5, bullet_point=[], product_description=described),
        listing("few", images=2),
        listing("kept", domain_name="amazon.ca"),
        listing("french", bullet_point=phrases("Une chaise", language="fr_FR")),
        listing("repeats", other_image_id=["repeats-0", "repeats-1"]),
        listing("plain", product_type="SOFA", color=phrases("Teal")),
    ]
    kept, plain = load_products(write_abo(tmp_path, listings))
    assert kept.description == "Item kept\nSeats two & folds"
    assert kept.images == ("ab/kept-0.jpg", "ab/kept-1.jpg", "ab/kept-2.jpg")
    assert (plain.type, plain.description) == ("SOFA", "Item plain\nColor: Teal\nA sturdy chair")


def test_names_a_missing_or_cut_off_download(tmp_path):
    with pytest.raises(TofuError, match=r"unpack abo-listings\.tar"):
        load_products(tmp_path)
    shard = write_abo(tmp_path, [listing("a")]) / "listings/metadata/listings_0.json.gz"
    shard.write_bytes(shard.read_bytes()[:-20])
    with pytest.raises(TofuError, match=r"listings_0\.json\.gz: damaged"):
        load_products(tmp_path)


def test_pairs_are_of_one_type_in_range_and_share_no_product():
    scores = {"twin": 0.91, "unlike": 0.69, "low": 0.7, "high": 0.9}
    everything = [product for kind in scores for product in products(kind, 5)]
    pairs = choose_pairs(everything, lambda a, b: scores[a.split()[0]], 9, 9, seed=0)
    kinds = sorted((pair.first.type, pair.second.type) for pair in pairs)
    assert kinds == [("high", "high")] * 2 + [("low", "low")] * 2
    assert len({product for pair in pairs for product in pair[:2]}) == 8


def test_the_seed_alone_decides_the_pairs():
    everything = [product for kind in "abcdef" for product in products(kind, 20)]
    first, reordered, reseeded = (
        choose_pairs(given, lambda a, b: 0.8, 3, 2, seed)
        for given, seed in [(everything, 0), (everything[::-1], 0), (everything, 1)]
    )
    assert len(first) == 6
    assert first == reordered != reseeded


def test_a_large_type_is_only_sampled():
    scored = []
    assert not choose_pairs(products("case", 5000), lambda *p: scored.append(p) or 1, 1, 1, 0)
    assert len(scored) == TRIES_PER_PAIR


class FixedScorer:
    def __init__(self):
        self.calls = 0

    def score(self, first, second):
        self.calls += 1
        return None, None, numpy.array([0.8])


def test_generates_resumes_and_feeds_eval(work, llm, monkeypatch):
    monkeypatch.setattr(BertScore, "_scorer", scorer := FixedScorer())
    listings = [listing(f"{kind}{n}", kind) for kind in ("CHAIR", "LAMP") for n in range(2)]
    abo, output = write_abo(work.path / "abo", listings, with_images=True), work.path / "pairs"
    names = ["Color", "color ", "size <image>"]
    labels = json.dumps({"characteristics": [{"name": n, "difference": "Bigger."} for n in names]})
    command = ["compairs", str(abo), "-o", str(output), "--url", llm.url]

    llm.intercept = lambda body: completion("{" if "lamp" in str(body) else labels)
    with pytest.raises(SystemExit, match="pairs with no questions: 1"):
        main(command)
    llm.intercept = lambda body: completion(labels)
    main(command)
    assert (len(llm.chats), scorer.calls) == (3, 2)

    work.source = output / "questions.jsonl"
    questions = load_questions(work.source)
    assert len(questions) == 4
    assert questions[0].question == (
        "Given the images of Product 1:<image><image><image> and the images of Product 2:"
        "<image><image><image>, can you compare them in terms of color?"
    )
    assert read_lines(work.source)[0]["labels"] == "model-labelled reconstruction"
    assert "Amazon Berkeley Objects" in (output / "README.md").read_text()
    assert all((abo / path).is_file() for path in (output / "images.txt").read_text().split())
    llm.intercept = lambda body: completion('{"match": true}')
    assert work.eval("--judge", llm.url)["tau=auto"].right == 4


@pytest.mark.slow
def test_bertscore_with_a_real_encoder(tmp_path):
    pytest.importorskip("bert_score")
    with open_journal(tmp_path / "scores.jsonl", Score) as journal:
        score = BertScore("distilbert/distilbert-base-uncased", None, journal)
        chair = "A red wooden chair with four legs"
        alike, unlike = "A blue wooden stool with three legs", "Vitamin E, 365 capsules"
        assert score(chair, chair) == 1 > score(chair, alike) > score(chair, unlike) + 0.1
