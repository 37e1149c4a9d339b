"""What a run's folder says of the run stays true, and the folder's other files stay as they are."""

import pytest

import sat
from runs import BASE
from sat.errors import DestinationExistsError


def test_a_readme_does_not_stop_a_run_but_a_tokenizer_that_it_would_replace_does(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    (tmp_path / "spiece.model").write_text("mine too")
    with pytest.raises(DestinationExistsError, match=r"holds spiece\.model, which"):
        sat.train(BASE | {"save": tmp_path, "train_iters": 1})
    (tmp_path / "spiece.model").unlink()
    sat.train(BASE | {"save": tmp_path, "train_iters": 1})
    assert (tmp_path / "README.md").read_text() == "mine"
