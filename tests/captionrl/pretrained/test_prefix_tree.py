import pytest
import torch

from captionrl.pretrained.prefix_tree import PrefixTree


@pytest.mark.parametrize("seed", range(20))
def test_each_token_is_predicted_by_a_node_that_sees_just_its_prefix(seed):
    generator = torch.Generator().manual_seed(seed)
    real = torch.arange(5) < torch.randint(6, (3, 4, 1), generator=generator)
    captions = torch.randint(2, (3, 4, 5), generator=generator).masked_fill(~real, -1)
    tree = PrefixTree(captions, real)

    prefixes = [(image, ()) for image in range(3)]
    for image, place in tree.filled.nonzero().tolist():
        seen = (tree.image == image).nonzero()[:, 0][tree.sees[image, place, tree.filled[image]]]
        assert tree.depth[seen].sort().values.tolist() == list(range(len(seen)))
        prefixes.append((image, tuple(tree.tokens[seen[tree.depth[seen].argsort()]].tolist())))
    expected = [(image, tuple(captions[image, row, :at].tolist())) for image, row, at in real.nonzero().tolist()]
    assert [prefixes[node] for node in tree.predictors] == expected
    assert len(set(prefixes)) == len(prefixes) == len({*expected, *prefixes[:3]})
