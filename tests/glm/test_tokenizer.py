import io

import numpy as np
import pytest
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from megac import InputError
from megac.glm import GLMTokenizer
from megac.glm.objective import Objective, next_blank
from megac.tokenizer import ByteTokenizer, load_tokenizer
from megac.tokenizer.ice import IceTokenizer
from megac.tokenizer.sentencepiece import Llama2Tokenizer

BYTES = GLMTokenizer(ByteTokenizer())
MASK, GMASK, SMASK, EOD, SOP, EOP = BYTES.ids


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    lines, model = ["the cat sat.", "a dog ran!", "who is it?", "it is a cat, not a dog."] * 5, io.BytesIO()
    options = {"vocab_size": 30, "model_type": "bpe", "pad_id": 3, "user_defined_symbols": ["<n>"], "minloglevel": 2}
    SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=model, num_threads=1, **options)
    path = tmp_path_factory.mktemp("ice") / "ice_text.model"
    path.write_bytes(model.getvalue())
    return path


def test_special_tokens_are_added_after_the_vocabulary():
    assert (BYTES.ids, BYTES.vocab_size, BYTES.eod) == ((257, 258, 259, 256, 260, 261), 262, 256)
    assert BYTES.tokenize("a[MASK]b[gMASK]") == [97, MASK, 98, GMASK]
    assert BYTES.detokenize([97, SMASK, SOP, 195, 169, EOP]) == "a[sMASK]<sop>é<eop>"
    assert bytes(BYTES.sentence_end_ids()) == b"\n!.:;?"


def test_the_texts_between_masks_get_no_bos(model_file):
    tokenizer = GLMTokenizer(Llama2Tokenizer(model_file))
    cat = SentencePieceProcessor(str(model_file)).encode("cat")
    assert tokenizer.tokenize("cat[MASK]cat") == [*cat, tokenizer.ids.mask, *cat]


def test_ice_needs_no_file_for_ids():
    tokenizer = GLMTokenizer(IceTokenizer())
    assert (tokenizer.vocab_size, tokenizer.eod, tokenizer.ids) == (150089, 20002, tuple(range(150000, 150006)))
    assert 20007 in tokenizer.sentence_end_ids()
    with pytest.raises(InputError, match="needs --tokenizer-model"):
        tokenizer.tokenize("text")


def test_ice_shifts_the_models_ids_and_keeps_newlines(model_file):
    tokenizer, model = GLMTokenizer(IceTokenizer(model_file)), SentencePieceProcessor(str(model_file))
    ids = tokenizer.tokenize("the cat\nsat.[MASK]")
    assert ids == [*(20000 + token for token in model.encode("the cat<n>sat.")), 150000]
    assert 20004 in ids
    assert tokenizer.detokenize([*ids, 150008, 150010, 7]) == "the cat\nsat.[MASK]\t   <7>"
    assert sorted(map(tokenizer.piece, tokenizer.sentence_end_ids())) == ["!", ".", "<n>", "?"]


@pytest.mark.parametrize("kind", ["bytes", "ice", "ice without a file"])
def test_a_saved_tokenizer_keeps_its_special_ids(tmp_path, model_file, kind):
    base = ByteTokenizer() if kind == "bytes" else IceTokenizer(model_file if kind == "ice" else None)
    saved = GLMTokenizer(base, range(300, 306))
    loaded = load_tokenizer(tmp_path, saved.save(tmp_path))
    assert (loaded.ids, loaded.vocab_size, loaded.base.files) == (saved.ids, saved.vocab_size, base.files)


@pytest.mark.parametrize(
    ("text", "tokens", "index"),
    [
        ("ab", [97, 98, GMASK], 2),
        ("", [GMASK], 0),
        ("a[sMASK]b", [97, SMASK, 98, EOD], 1),
        ("[gMASK]a[MASK]", [GMASK, 97, MASK], 2),
    ],
)
def test_a_prompt_gets_a_gmask_or_an_eod_where_it_needs_one(text, tokens, index):
    blank = next_blank(BYTES.tokenize(text), BYTES)
    assert (blank.tokens, blank.separator, blank.index, blank.stop_ids) == (
        [*tokens, SOP],
        len(tokens),
        index,
        (EOP, EOD),
    )


def test_blanks_of_one_kind_are_filled_from_the_left():
    blank = next_blank(BYTES.tokenize("[MASK]-[sMASK]-[MASK]"), BYTES)
    blank = next_blank(blank.filled(b"one"), BYTES, MASK)
    assert BYTES.detokenize(done := blank.filled(b"two")) == "one-[sMASK]-two"
    assert next_blank(done, BYTES, MASK) is None


@pytest.mark.parametrize("axes", [1, 2])
@pytest.mark.parametrize("settings", [{"gpt_prob": 1}, {"single_span_prob": 1}], ids=["suffix", "span"])
def test_a_blank_has_the_positions_that_training_gave_it(axes, settings):
    sample = Objective(BYTES.ids, 40, position_axes=axes, **settings).corrupt([*range(97, 116), EOD], 3)
    (separator,), (length,) = sample["attention_mask"], sample["slot_lengths"]
    mask_id = GMASK if "gpt_prob" in settings else MASK
    blank = next_blank(sample["text"][:separator].tolist(), BYTES, mask_id)
    assert blank.tokens == sample["text"][: separator + 1].tolist()
    np.testing.assert_array_equal(blank.positions(length, axes), sample["position_id"][..., :length])
