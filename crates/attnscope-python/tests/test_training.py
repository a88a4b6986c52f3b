"""The monitor, in a loop and in `Trainer`, and across two processes."""

import math
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from models import assert_near, text, tiny
from transformers import Trainer, TrainerCallback, TrainingArguments

import attnscope
from attnscope.transformers import CollapseCallback


def test_a_plain_loop_is_warned_of_a_collapse(caplog):
    model = tiny("llama", "sdpa", initializer_range=0.02)
    monitor = attnscope.Monitor(model, every=2)
    for step in range(12):
        if step == 7:
            model.model.layers[1].self_attn.q_proj.weight.data[:8] *= 1e6
        with monitor.step(step):
            model(**text([16, 9], seed=step))
    assert [(x.step, x.layer, x.head, x.kind) for x in monitor.alerts[:1]] == [(8, 1, 0, "fall")]
    assert {(x.layer, x.head) for x in monitor.alerts} == {(1, 0)}
    assert str(monitor.alerts[0]) in caplog.text
    assert monitor.layers[1] == "model.layers.1.self_attn"
    assert len(monitor.to_csv().splitlines()) == 1 + 8 * 6


def test_trainer_logs_the_metrics_and_still_logs_its_loss(tmp_path):
    class Reporter(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            reported.append(dict(logs))

    reported, ids = [], text([8] * 8)["input_ids"]
    options = {"max_steps": 5, "logging_steps": 1, "gradient_accumulation_steps": 2}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    Trainer(
        tiny("llama", "attnscope", initializer_range=1e-4),
        TrainingArguments(tmp_path, per_device_train_batch_size=2, **options, **quiet),
        train_dataset=[{"input_ids": row, "labels": row} for row in ids],
        callbacks=[Reporter(), CollapseCallback(every=2)],
    ).train()
    assert sum("loss" in logs for logs in reported) == 5
    entropies = [x["attention/mean_entropy"] for x in reported if "attention/mean_entropy" in x]
    # Attention is uniform over 1 to 8 keys.
    assert_near(entropies, [math.lgamma(9) / 8] * 3, 1e-3)


def watch_and_monitor(batches):
    model = tiny("llama", "sdpa")
    monitor = attnscope.Monitor(model)
    with attnscope.watch(model) as scope, monitor.step(0):
        for inputs in batches:
            model(**inputs)
    return [*(x[key] for x in scope.heads() for key in list(x)[3:]), *monitor.metrics.values()]


def as_rank(rank, folder, batches, expected):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    assert_near(watch_and_monitor([batches[rank]]), expected, 1e-6)
    dist.destroy_process_group()


def test_two_ranks_have_the_summaries_of_both_batches(tmp_path):
    batches = [text([9, 1]), text([4], seed=1)]
    torch.multiprocessing.spawn(as_rank, (tmp_path, batches, watch_and_monitor(batches)), nprocs=2)


def test_the_example_of_sharded_keys_checks_itself():
    example = Path(__file__).parents[1] / "examples/sharded_keys.py"
    assert "agree" in subprocess.check_output([sys.executable, example, "600"], text=True)
