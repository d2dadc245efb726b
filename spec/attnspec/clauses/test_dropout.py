"""§5.4: residual dropout."""

from attnspec.rules import NotApplicable, clause


@clause("dropout.evaluation", paper="5.4")
def test_evaluation_is_deterministic(model):
    """In evaluation mode nothing is dropped, whatever the rate."""
    if not model.has_dropout and not model.is_random:
        raise NotApplicable
    for rate in model.dropout_in_evaluation.values():
        assert rate == 0, f"A dropout runs at rate {rate:g}."
    assert not model.is_random, "Two seeds give two outputs."


@clause("dropout.training", paper="5.4")
def test_training_drops_out(model):
    """In training mode every dropout works, also after an evaluation."""
    if not (model.has_dropout and model.trains):
        raise NotApplicable
    for dropout, rate in model.dropout_in_training.items():
        assert rate > 0, "A dropout runs at rate 0."
        assert model.dropout_in_later_training().get(dropout, 0) > 0, f"A dropout's rate falls from {rate:g} to 0."


@clause("dropout.sub-layers", paper="5.4")
def test_each_sub_layers_output_is_dropped(layer):
    """Dropout is applied to each sub-layer's output, before the sum and the norm."""
    if not layer.has_dropout:
        raise NotApplicable
    for sublayer in layer.sublayers:
        assert sublayer.has_dropout_on_output
        assert not sublayer.has_dropout_on_sum


@clause("dropout.embeddings", paper="5.4")
def test_the_sum_of_embeddings_and_positions_is_dropped(embedding):
    """Dropout is applied to the sum of the embeddings and the positions."""
    if embedding.dropped is None:
        raise NotApplicable
    assert embedding.dropped
