"""The GPU path on fake tensors, which have a device and a shape but no values."""

import pytest
import torch
from torch._subclasses import FakeTensor

import torch_lm_utils as tlu
from support.devices import Calls, fake_devices, record_graphs
from support.tiny import save_tiny, tiny_model
from support.tokenizers import add_tokenizer
from torch_lm_utils.models.readers.checkpoint import named_weights
from torch_lm_utils.models.readers.quantized_file import split_matrices
from torch_lm_utils.storage import transfer

FORMATS = [None, "int8", "int4"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """By format. Quantising needs values, so it is done beforehand."""
    root = tmp_path_factory.mktemp("formats")
    oracle = tiny_model("gemma3_text", num_hidden_layers=2, sliding_window_pattern=2)
    found = {None: save_tiny(oracle, root / "float", dtype=torch.bfloat16)}
    for kind in FORMATS[1:]:
        tlu.load_model(found[None], quantize=kind).save(found.setdefault(kind, root / kind))
    return found


@pytest.fixture(autouse=True)
def one_device_of_each_kind(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)


@pytest.fixture(scope="module")
def adapter(adapted):
    settings = {"layers_to_transform": [0, 1], "use_dora": True, "trainable_token_indices": [3, 5]}
    return adapted("gemma3_text", target_modules=["q_proj", "down_proj"], **settings)[1]


def assert_on(device, tensor, *shape):
    assert (tensor.device.type, tensor.dtype, tensor.shape) == (device, torch.float32, shape)


@pytest.mark.parametrize(
    ("device", "kind"), [("cuda", None), ("cuda", "int8"), ("cuda", "int4"), ("mps", "int4")]
)
def test_everything_stays_on_the_device(folders, adapter, device, kind):
    with fake_devices():
        model = tlu.load_model(folders[kind], device=device)
        session = model.session(adapter=adapter, chunks=2)
        assert_on(device, session.feed(list(range(12)), all_logits=True), 12, 131)
        assert_on(device, session.feed(torch.ones(2, 54)), 131)
        session.rollback(1)
        assert_on(device, model.feed_batch([session.fork(), model.session()], [[1], [2, 3]]), 2, 131)
        assert_on(device, session.score([4, 5]), 2)
        assert_on(device, session.hidden_states([6], layers=[1]), 1, 1, 54)

        chunk = model.chunk(range(1), token_batch=4, cache_length=4, cache_dtype=torch.float32)
        chunk.set_left_padding(1)
        assert_on(device, model.head(chunk.run(torch.ones(4, 54))), 4, 131)
        assert_on(device, chunk.cache()[0], 1, 2, 3, 20)
        assert {value.device.type for value in chunk.export_inputs(torch.ones(4, 54))} == {device}


@pytest.mark.parametrize(("kind", "cuda_graphs"), [(None, False), ("int4", False), ("int8", True)])
def test_a_decode_step_neither_waits_for_the_card_nor_moves_its_cache(
    folders, adapter, monkeypatch, kind, cuda_graphs
):
    record_graphs(monkeypatch)
    monkeypatch.setattr("torch_lm_utils.ops.cuda.has_kernels", lambda device: True)
    with fake_devices():
        model = tlu.load_model(folders[kind], device="cuda", cuda_graphs=cuda_graphs)
        session = model.session(adapter=adapter)
        session.feed([1, 2])
        buffer = session._sequence.cursor.state.caches[0].buffer
        with Calls() as calls:
            assert_on("cuda", session.feed([3]), 131)
    assert not calls.crossings()
    assert session._sequence.cursor.state.caches[0].buffer is buffer
    matrices = [args[1] for operator, args, *_ in calls.log if "matvec" in str(operator)]
    assert len({id(matrix) for matrix in matrices}) == 2 * 7 + 1


def test_an_int8_cache_is_written_and_read_without_the_host(folders):
    with fake_devices():
        session = tlu.load_model(folders[None], device="cuda").session(cache_dtype=torch.int8)
        session.feed([1, 2])
        with Calls() as calls:
            assert_on("cuda", session.feed([3]), 131)
    assert not calls.crossings()


@pytest.mark.parametrize("device", ["cuda", "mps"])
@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 9, "top_p": 0.9, "min_p": 0.1}])
def test_generation_reads_only_the_token_back(folders, monkeypatch, device, options):
    reads = []
    monkeypatch.setattr(FakeTensor, "__int__", lambda token: reads.append(token) or 7)
    with fake_devices():
        session = tlu.load_model(add_tokenizer(folders[None]), device=device).session()
        session.feed([1, 2])
        with Calls() as calls:
            str(session.generate([3], max_new_tokens=2, **options))
    assert session.tokens == [1, 2, 3, 7, 7] and not calls.crossings()
    assert [(token.device.type, token.numel()) for token in reads] == [(device, 1)] * 2


def test_the_stand_ins_do_catch_waiting_and_mixing():
    with fake_devices(), Calls() as calls:
        x = torch.ones(4, device="cuda")[1:]
        with pytest.raises(RuntimeError, match="local_scalar_dense"):
            x.sum().item()
        with pytest.raises(RuntimeError, match="two devices"):
            x + torch.ones(3)
        assert not calls.crossings()
        x.cpu(), torch.ones(3).to("cuda"), torch.tensor([1, 2], device="cuda")
        assert len(calls.crossings()) >= 3


@pytest.mark.parametrize("device", ["cuda", "mps"])
@pytest.mark.parametrize("kind", FORMATS)
def test_weights_go_over_once_in_bounded_blocks_and_as_they_are_stored(folders, monkeypatch, device, kind):
    monkeypatch.setattr(transfer, "BLOCK_BYTES", 2048)
    stored = tlu.open_tensors(folders[kind])
    with fake_devices(), Calls() as calls:
        held = split_matrices(named_weights(tlu.load_model(folders[kind], device=device)._engine.weights))
    sizes = [block.nbytes for block in calls.crossings()]
    assert max(sizes) <= 2048
    assert sum(sizes) == sum(tensor.nbytes for tensor in stored.values())
    assert {name: (tensor.device.type, tensor.dtype, tensor.shape) for name, tensor in held.items()} == {
        name: (device, tensor.dtype, tensor.shape) for name, tensor in stored.items()
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "xpu"}, "must be 'cpu', 'cuda' or 'mps', not 'xpu'"),
        ({"device": torch.device("meta")}, "not 'meta'"),
        ({"device": "cuda:1"}, "finds 1 cuda device"),
        ({"device": "cuda:first"}, "is not a device"),
        ({"device": "cuda", "backend": "native"}, "runs on the CPU"),
        ({"device": "mps", "cuda_graphs": True}, "needs device='cuda'"),
    ],
)
def test_other_devices_are_refused(folders, options, message):
    with pytest.raises(tlu.UnsupportedError, match=message):
        tlu.load_model(folders[None], **options)
