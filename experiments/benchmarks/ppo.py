"""One PPO update on hh-rlhf prompts, from sampling to the last optimiser step, against trl 1.12's.

The peer is made to sample the answers that we did. The reference is another model than the policy, so that both
sides have a KL to agree on. On a GPU a first update, which loads the kernels, is not timed.
"""

from tempfile import TemporaryDirectory

from timing import MODEL, ON_GPU, agree, apart, parser, peak_memory, ratio
from workload import save_untrained_reward, typical_batch

from tiltlab.config.stages import Align


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--reference", default=f"{MODEL}-Instruct", help="with the model's vocabulary")
    options.add_argument("--peers", default=".venv-peers/bin/python")
    options.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    options.add_argument("--episodes", type=int, default=16)
    options.add_argument("--at-once", type=int, default=4, help="episodes in a pass")
    options.add_argument("--prompt-tokens", type=int, default=256, help="longer prompts are left out")
    options.add_argument("--answer-tokens", type=int, default=32)
    given = options.parse_args()
    rows, padding = typical_batch(
        given.data,
        given.model,
        "prompts",
        given.episodes,
        given.prompt_tokens,
        lambda row: len(row["prompt"]),
    )
    settings = Align(
        updates=2 if ON_GPU else 1,
        batch_size=given.episodes,
        micro_batch_size=given.at_once,
        max_answer_tokens=given.answer_tokens,
    )
    # With one trunk to train, twice the rows in a pass take the same memory.
    shared = settings.model_copy(update={"shared_critic": True, "micro_batch_size": 2 * given.at_once})
    with TemporaryDirectory() as reward:
        save_untrained_reward(given.model, reward)
        job = {"rows": rows, "model": given.model, "frozen": {"reference": given.reference, "reward": reward}}
        runs = [
            apart("workload:our_stage", "ppo:PPO", job | {"settings": variant}, given.precision)
            for variant in (settings, shared)
        ]
        # With bf16 weights it is at its fastest, and rounds small steps away. Its memory is then no match for ours.
        kinds = {"fp32": ["fp32"], "bf16": ["bf16", "mixed"]}[given.precision]
        peers = {
            kind: apart("ppo_peer:update", job, settings, runs[0][0]["answers"], kind, python=given.peers)
            for kind in kinds
        }
    for (ours, memory), critic, target in zip(runs, ("separate critic", "shared trunk"), (2, 4), strict=True):
        work = f"PPO in {given.precision}, {critic}"
        sample, seconds = (
            f"{len(rows)} episodes, padding {padding:.2f}×",
            ours["times"][-1] - ours["times"][-1 - settings.epochs],
        )
        for kind, ((their_seconds, their_kl), _) in peers.items():
            check = agree("KL", abs(ours["history"][0]["kl"] - their_kl), 1e-3 if kind == "fp32" else 0.5)
            ratio(f"{work}: {sample}; {check}", seconds, f"trl 1.12 in {kind}", their_seconds, target)
        peak_memory(work, memory, f"trl 1.12 in {kinds[-1]}", peers[kinds[-1]][1])


if __name__ == "__main__":
    main()
