import copy
import dataclasses
from types import SimpleNamespace

import pytest

import replaymem as rm

ENVS, SLOTS = 4, 30


@pytest.fixture
def kit(extra):
    torch = extra("torch")
    torch.manual_seed(0)
    return SimpleNamespace(
        torch=torch,
        Stock=extra("rsl_rl.storage").ReplayBuffer,
        Ours=extra("replaymem.integrations.rsl_rl").ReplayBuffer,
        TensorDict=extra("tensordict").TensorDict,
        example=extra("examples.rsl_rl_sac"),
    )


def transitions(kit, count, ending=0.05, device="cpu"):
    """Each action holds its step's time and environment. The policy has a history of 3 frames."""
    torch = kit.torch

    def groups(past):
        nested = {"pixels": (99 * past[:, -1].abs()).to(torch.uint8), "state": past[:, -1]}
        return kit.TensorDict({"policy": past.flatten(1), "more": nested}, [ENVS]).to(device)

    past = torch.rand(ENVS, 1, 2).repeat(1, 3, 1)
    for time in range(count):
        step, after = kit.Stock.Transition(), torch.cat([past[:, 1:], torch.rand(ENVS, 1, 2)], 1)
        done = torch.rand(ENVS) < ending
        step.observations, step.next_observations = groups(past), groups(after)
        step.actions = torch.tensor([[time, env] for env in range(ENVS)]).float().to(device)
        step.rewards, step.dones = torch.randn(ENVS).to(device), done.to(device)
        step.terminated = (done & (torch.rand(ENVS) < 0.5)).to(device)
        past = torch.where(done[:, None, None], torch.rand(ENVS, 1, 2), after)
        yield step


def windows(batch):
    """All that is said of each row that was drawn, by its time and environment."""
    groups = batch.observations, batch.next_observations
    parts = [group[key] for group in groups for key in sorted(group.keys(True, True), key=str)]
    parts += [batch.rewards, batch.valid, batch.terminated]
    rows = zip(*(part.tolist() for part in parts), strict=True)
    kinds = [(part.dtype, part.shape) for part in parts]
    return {tuple(at): (row, kinds) for at, row in zip(batch.actions.tolist(), rows, strict=True)}


def assert_alike(ours, stock, length):
    drawn, expected = (windows(each.sample(2000, length)) for each in (ours, stock))
    assert len(expected) == stock.size == ours.size
    assert len(drawn) == len(ours.buffer) >= min(stock.size, 0.7 * ENVS * SLOTS)
    assert drawn == {at: expected[at] for at in drawn}


@pytest.mark.parametrize("frame_stack", [1, {"policy": rm.History(3)}, {"policy": {"length": 3}}])
def test_it_answers_as_rsl_rls_own_does(kit, frame_stack):
    stock = kit.Stock(ENVS, ENVS * SLOTS + 1)
    ours = kit.Ours(ENVS, ENVS * SLOTS + 1, frame_stack=frame_stack)
    for time, step in enumerate(transitions(kit, 80)):
        with kit.torch.inference_mode():
            for each in (ours, stock):
                each.clear() if time in (0, 70) else None
                each.add_transition(step)
        assert (ours.write_index, ours.step) == (stock.write_index, stock.step)
        assert ours.latest_indices(5).tolist() == stock.latest_indices(5).tolist()
        assert (ours.latest_observations(5) == stock.latest_observations(5)).all()
        if time % 13 == 0:
            assert_alike(ours, stock, [1, 3, 8][time % 3])
    assert ours.buffer.stats()["silent_resets"] == 0
    batch = ours.sample(9, 2)
    assert isinstance(batch, kit.Stock.Batch)
    assert batch.observations.batch_size == batch.next_observations["more"].batch_size == (9,)
    assert not batch.observations["policy"].is_inference()


def test_a_history_and_a_store_each_save_memory(kit):
    (step,), sizes = transitions(kit, 1), []
    for options in [{}, {"frame_stack": {"policy": rm.History(3)}}, {"store": "bfloat16"}]:
        ours = kit.Ours(ENVS, 4000, **options)
        ours.add_transition(step)
        sizes.append(ours.buffer.nbytes)
    assert max(sizes[1:]) < 0.85 * sizes[0]
    rounded = step.observations["policy"].bfloat16().float()
    assert ours.latest_observations(1)["policy"].equal(rounded)


def test_its_draws_follow_torchs_seed(kit):
    steps, draws = list(transitions(kit, 9)), []
    for seed in [1, 2, 1]:
        kit.torch.manual_seed(seed)
        ours = kit.Ours(ENVS, 99)
        for step in steps:
            ours.add_transition(step)
        draws.append(ours.sample(20).actions.tolist())
    assert draws[0] == draws[2] != draws[1]


def test_a_step_that_was_left_out_never_reaches_a_normaliser(kit):
    ours, (step,) = kit.Ours(ENVS, 99), transitions(kit, 1)
    step.rewards[1] = float("nan")
    ours.add_transition(step)
    assert ours.latest_observations(1)["policy"].equal(step.observations["policy"][[0, 2, 3]])


def test_it_reads_nothing_back(kit):
    ours = kit.Ours(ENVS, ENVS * SLOTS, device="meta", frame_stack={"policy": rm.History(3)})
    for step in transitions(kit, 3):
        ours.add_transition(step)
    assert ours.sample(7, 3).rewards.shape == (7, 3)


def test_its_methods_compile_whole_and_follow_the_growing_buffer(kit):
    torch, steps = kit.torch, transitions(kit, 40)
    stock, ours = kit.Stock(ENVS, ENVS * SLOTS), kit.Ours(ENVS, ENVS * SLOTS)
    write = torch.compile(ours.write_transition, fullgraph=True, backend="eager")
    sample = torch.compile(ours.sample, fullgraph=True, backend="eager")
    for time, step in enumerate(steps):
        stock.add_transition(step)
        with torch.compiler.set_stance("fail_on_recompile" if time > 1 else "default"):
            (write if time else ours.write_transition)(step)
            ours.advance()
            if time % 13 == 1:
                assert_alike(SimpleNamespace(sample=sample, size=ours.size, **vars(ours)), stock, 3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
def test_once_compiled_it_is_not_compiled_again_for_the_copies_that_a_capture_makes(kit):
    stock = kit.Stock(ENVS, ENVS * SLOTS)
    ours = kit.Ours(ENVS, ENVS * SLOTS, frame_stack={"policy": rm.History(3)})
    ours.compile()
    for time, step in enumerate(list(transitions(kit, 9))):
        stock.add_transition(step)
        with kit.torch.compiler.set_stance("fail_on_recompile" if time > 2 else "default"):
            with kit.torch.inference_mode():
                if time > 2:
                    vars(step).update({name: part.clone() for name, part in vars(step).items()})
                ours.add_transition(step)
            assert_alike(ours, stock, 3)


def test_real_graphs_replay_its_writes_and_draws(kit):
    if not kit.torch.cuda.is_available():
        pytest.skip("it needs CUDA")
    assert kit.example.train(kit.example.OURS | {"use_cuda_graph": True}, 0, device="cuda") > 40


def test_it_keeps_to_its_share_of_a_cards_memory(kit, monkeypatch):
    monkeypatch.setattr(kit.torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(kit.torch.cuda, "mem_get_info", lambda device: (20_000, 10**9))
    ours, steps = kit.Ours(ENVS, 10**6, 3, 0.5), transitions(kit, 99)
    with pytest.raises(ValueError, match="min_steps_per_env is 500"):
        kit.Ours(ENVS, 10**6, 500, 0.5).add_transition(next(steps))
    with pytest.warns(UserWarning, match="and not 250,000"):
        ours.add_transition(next(steps))
    for step in steps:
        ours.add_transition(step)
    assert 9000 < ours.buffer.nbytes <= 10_000
    assert ours.size == ours.buffer.capacity
    assert ours.write_index == ours.step == 98 % ours.num_slots


def test_what_it_cannot_serve_is_refused(kit):
    ours, (step, later) = kit.Ours(ENVS, 99), transitions(kit, 2)
    with pytest.raises(RuntimeError, match="empty"):
        ours.sample(1)
    with pytest.raises(ValueError, match=r"room for 2 steps .* min_steps_per_env is 3"):
        kit.Ours(ENVS, 2 * ENVS, 3).add_transition(step)
    with pytest.raises(ValueError, match="polcy"):
        kit.Ours(ENVS, 99, frame_stack={"polcy": rm.History(3)}).add_transition(step)
    ours.add_transition(step)
    with pytest.raises(AttributeError, match=r"no 'rewards'.*use buffer\.take or buffer\.update"):
        ours.rewards[0] = 1
    wrong = copy.copy(later)
    wrong.actions = later.actions[:, :1]
    with pytest.raises(ValueError, match="action has shape"):
        ours.add_transition(wrong)
    assert (ours.size, len(ours.buffer), ours.write_index) == (ENVS, ENVS, 1)
    with pytest.raises(TypeError, match="pass it to rsl_rl's SAC"):
        rm.integrations.rsl_rl.SAC(None, [], ours)


def runner(kit, algorithm):
    kit.torch.manual_seed(0)
    cfg = kit.example.settings()
    cfg["algorithm"] |= algorithm | {"num_warmup_transitions": 160, "replay_buffer_capacity": 320}
    return kit.example.OffPolicyRunner(kit.example.ReachingEnv(), cfg)


def test_rsl_rls_runner_trains_saves_and_resumes_with_it(kit, tmp_path):
    history = dataclasses.asdict(kit.example.OURS["frame_stack"]["policy"])
    settings = kit.example.OURS | {"frame_stack": {"policy": history}}
    runs = []
    for algorithm in (kit.example.STOCK, settings):
        runs.append(runner(kit, algorithm))
        runs[-1].learn(2)  # within the warm-up, so both have drawn the same random numbers
    stock, ours = runs
    saved = [run.alg.save() for run in runs]
    for part in ["actor_state_dict", "critic_state_dict", "return_normalizer_state_dict"]:
        kit.torch.testing.assert_close(saved[0][part], saved[1][part], rtol=0, atol=0)

    ours.learn(6)
    assert ours.alg.num_critic_updates == 12
    assert ours.alg.storage.buffer.stats()["silent_resets"] == 0
    assert ours.alg.storage.buffer.fields["obs"].keys() == {"policy", "critic"}
    ours.save(tmp_path / "model.pt")
    for resumed in (stock, runner(kit, settings)):
        resumed.load(tmp_path / "model.pt")
        resumed.learn(3)
        assert resumed.alg.num_critic_updates > 12


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
def test_a_compile_mode_compiles_the_buffer_too(kit, monkeypatch):
    algorithm, calls = runner(kit, kit.example.OURS).alg, []
    monkeypatch.setattr(algorithm.storage, "compile", lambda: calls.append(1))
    for mode in [None, "default"]:
        algorithm.compile(mode)
    assert len(calls) == 1


@pytest.mark.slow
def test_sac_learns_as_well_with_it(kit):
    kit.torch.set_num_threads(1)
    stock, ours = (
        [kit.example.train(algorithm, seed) for seed in range(2)]
        for algorithm in (kit.example.STOCK, kit.example.OURS)
    )
    assert min(ours) > 40  # doing nothing scores 7
    assert sum(ours) > 0.95 * sum(stock)
