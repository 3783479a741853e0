"""One cell, round by round. It hands out its clients' jobs, and takes their models back to finish the round."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fljax import attacks
from fljax.engine import adversary, server
from fljax.engine.algorithms import LocalSgd, Work, effective_steps
from fljax.engine.evaluation import Evaluator
from fljax.engine.lanes import Job, Poison, Trainer, batch_orders
from fljax.engine.population import Population
from fljax.engine.settings import Settings
from fljax.engine.state import State, Unmade, made
from fljax.engine.step import Extras
from fljax.engine.streams import Stream, generator, key_bits
from fljax.engine.task import Pixels, Task
from fljax.registry import Configured

Record = dict[str, Any]
"""One round's numbers, as plain Python values. What was not measured is absent."""

SHARES = ("accuracy", "worst_client_accuracy", "asr", "ttlr")
"""Ratios of counts. Six decimals hold them, and drop the error of a float32 division."""
HEALTH = {
    "model_finite": "the model is not finite",
    "variances_positive": "a batch-norm variance is negative",
    "honest_alive": "every honest update is invalid",
    "outputs_finite": "the test outputs are not finite",
}


def _plain(array: np.ndarray) -> Any:
    """Python values. A float32 becomes the shortest decimal that identifies it: 0.784, not 0.7839999794960022."""
    return (array.astype(str).astype(float) if array.dtype == np.float32 else array).tolist()


class Simulation:
    """A cell in training.

    Args:
        settings: The cell.
        task: Its dataset and network.
        observe: Called each round with the submitted `(n, d)` updates and the mask of attackers.
    """

    def __init__(
        self, settings: Settings, task: Task, observe: Callable[[jax.Array, np.ndarray], None] | None = None
    ) -> None:
        self.settings, self.task, self.observe = settings, task, observe
        self.population = Population.draw(settings, task.dataset)
        self.evaluator = Evaluator(task, self.population)
        self.algorithm: LocalSgd = settings.clients.algorithm()
        self.layout = task.net.shared(settings.server.buffers)
        self.guard = server.Guard(settings.defence, self.layout, settings.f, settings.clients.total)
        self.trigger = settings.data_attack if settings.backdoor else None
        if settings.clean and min(task.dataset.image_shape[:2]) >= attacks.badnets.options["trigger_size"].default:
            self.trigger = Configured(attacks.badnets)
        self.history: list[Record] = []
        self.divergence: str | None = None
        self._unread: list[tuple[Record, Record]] = []
        """Rounds that are still on the device: their diagnostics, and their test metrics."""
        self.state = self._first_state()

    def _first_state(self) -> State:
        settings, net, attack = self.settings, self.task.net, self.settings.update_attack
        model = net.init(int(generator(settings.seed, Stream.WEIGHTS).integers(2**31)))
        zeros = np.zeros(self.layout.size, np.float32)
        remembered = settings.masked or (attack is not None and "previous_update" in attack.needs)
        arrays = (
            model,
            zeros if remembered else None,
            settings.server.optimizer().init(zeros),
            self.algorithm.init(settings.clients.total, net.params.size),
        )
        rule_state = Unmade() if settings.defence.rule.component.init else None
        attack_state = Unmade() if attack and attack.component.init else None
        return State(0, *self.task.at_home(arrays), rule_state, attack_state)  # type: ignore[call-arg]

    @property
    def finished(self) -> bool:
        return self.divergence is not None or self.state.round >= self.settings.rounds

    def _cast(self, round: int) -> tuple[np.ndarray, np.ndarray]:
        """A round's clients, and which of them attack."""
        clients = self.population.cohort(self.settings, round)
        attacking = not self.settings.clean and self.settings.attackers.active(round)
        return clients, np.isin(clients, self.population.malicious) & attacking

    def jobs(self) -> list[Job]:
        """The next round's local training: a job for each client, and then the root run if the defence asks for it."""
        settings, local, task = self.settings, self.settings.clients, self.task
        round = self.state.round + 1
        lr = local.lr * local.schedule(round=round, rounds=settings.rounds)
        rates = np.array([lr, local.momentum, local.weight_decay, self.algorithm.proximal], np.float32)
        model = task.everywhere(self.state.model)
        plain = poisoned = Extras(origin=model[task.net.buffers.size :] if self.algorithm.proximal else None)
        if settings.masked:
            bits = key_bits(settings.seed, Stream.GRADIENT_MASK, round)
            arguments = self.state.model, self.state.previous_update, np.int32(round), bits
            mask = task.everywhere(adversary.gradient_mask(settings.data_attack, task.net.params, *arguments))
            plain, poisoned = plain._replace(mask=jnp.ones_like(mask)), plain._replace(mask=mask)

        def job(client: int, examples: np.ndarray, batch_size: int, epochs: int, attacks: bool = False) -> Job:
            orders = batch_orders(examples, batch_size, epochs, generator(settings.seed, Stream.BATCHES, round, client))
            extras, poison = plain, None
            if attacks and settings.data_attack:
                index = int(np.argmax(self.population.malicious == client))
                extras, poison = poisoned, Poison(settings.data_attack, round, index)
            if self.algorithm.corrected:
                correction = self.algorithm.correction(self.state.algorithm, client)
                extras = extras._replace(correction=task.everywhere(correction))
            return Job(model, orders[:1] if self.algorithm.one_batch else orders, rates, extras, poison)

        jobs = [
            job(int(client), self.population.train[client], local.batch_size, local.epochs, attacks)
            for client, attacks in zip(*self._cast(round), strict=True)
        ]
        if "root_update" in settings.defence.needs:
            batch_size = settings.server.root_batch_size or local.batch_size
            jobs.append(job(local.total, self.population.root, batch_size, settings.server.root_epochs or local.epochs))
        return jobs

    def finish_round(self, jobs: Sequence[Job], trained: Sequence[jax.Array]) -> None:
        """Attack, aggregate, step and evaluate. `state` changes in one assignment, so an interruption is harmless."""
        settings, state, net = self.settings, self.state, self.task.net
        round = state.round + 1
        clients, malicious = self._cast(round)
        n, needs = len(clients), settings.defence.needs
        counts = np.array([len(self.population.train[client]) for client in clients], np.float32)
        steps = effective_steps(np.array([len(job.orders) for job in jobs]), settings.clients.momentum)
        identities = np.append(clients, np.int32(settings.clients.total))[: len(jobs)]
        work = Work(identities, np.pad(counts, (0, len(jobs) - n)), steps.astype(np.float32), jobs[0].rates[0])
        updates, statistics, root_update, algorithm_state = server.collect(
            net, self.layout, self.algorithm, n, state.model, list(trained), state.algorithm, work
        )
        inputs = server.Inputs(
            state.model,
            clients,
            counts,
            malicious & settings.honest_only,
            statistics,
            key_bits(settings.seed, Stream.RULE, round),
            root_update,
            reported_evidence=self.evaluator.evidence(trained[:n], clients) if "reported_evidence" in needs else None,
        )
        attack, attack_state = settings.update_attack, state.attack
        if attack and (malicious.any() or attack.component.init):
            updates, attack_state = self._strike(attack, updates, inputs, malicious)
        if self.observe:
            self.observe(updates, malicious)
        result, valid = self.guard.aggregate(updates, self._completed(inputs, updates))
        stepped = server.apply(
            net,
            settings.server.optimizer,
            np.float32(settings.server_lr),
            state.model,
            state.optimizer,
            result._replace(state=None),
            statistics,
            valid,
            malicious,
        )
        if jax.tree.leaves(algorithm_state):
            heeded = valid & ~inputs.hidden
            algorithm_state = server.settle(net, self.algorithm, algorithm_state, updates, heeded, work)
        record = {"round": round, "clients": clients, "malicious": malicious, **stepped.diagnostics}
        due = round % settings.eval.every == 0 or round == settings.rounds
        measured = self.evaluator.test(stepped.model, self.trigger, settings.eval.ece_bins) if due else {}
        self._unread.append((record, measured))
        previous = None if state.previous_update is None else stepped.step
        self.state = State(
            round, stepped.model, previous, stepped.optimizer_state, algorithm_state, result.state, attack_state
        )

    def run_round(self, trainer: Trainer) -> None:
        """A round with the lanes to itself."""
        jobs = self.jobs()
        self.finish_round(jobs, trainer.train(jobs))

    def _completed(self, inputs: server.Inputs, updates: jax.Array) -> server.Inputs:
        """The inputs, with evidence about these updates and with the rule's state."""
        if "evidence" in self.settings.defence.needs:
            models = server.submitted_models(inputs.model, updates, inputs.statistics)
            inputs = inputs._replace(evidence=self.evaluator.evidence(models, inputs.client_ids))
        state = made(self.state.rule, lambda: self.guard.initial_state(updates, inputs), self.task.at_home)
        return inputs._replace(state=state)

    def _examples(self, positions: np.ndarray) -> adversary.Examples:
        data = self.task.dataset
        return adversary.Examples(data.x_train[positions], np.where(positions < 0, -1, data.y_train[positions]))

    def _strike(
        self, attack: Configured[Any], updates: jax.Array, inputs: server.Inputs, malicious: np.ndarray
    ) -> attacks.Attacked:
        settings, state, population = self.settings, self.state, self.population
        round = state.round + 1
        probes, measures = "defence" in attack.needs, "attacker_loss" in attack.needs
        known = adversary.Knowledge(
            malicious,
            inputs.client_ids,
            np.int32(round),
            key_bits(settings.seed, Stream.ATTACK, round),
            state.model,
            Pixels(self.task.dataset.mean, self.task.dataset.std),
            state.previous_update,
        )
        if probes:
            guessed = inputs._replace(key_bits=key_bits(settings.seed, Stream.PROBE, round))
            known = known._replace(inputs=self._completed(guessed, updates))
        if probes and "evidence" in settings.defence.needs:
            longest = max(map(len, population.held_out))
            splits = np.full((len(malicious), longest + -longest % 64), -1)
            for row, client in zip(splits, inputs.client_ids, strict=True):
                row[: len(population.held_out[client])] = population.held_out[client]
            known = known._replace(anchor=self._examples(population.anchor), held_out=self._examples(splits))
        if measures:
            own = np.concatenate([population.train[client] for client in population.malicious])
            shuffled = generator(settings.seed, Stream.ATTACKER_DATA, round).permutation(own)
            sample = self._examples(np.resize(shuffled, adversary.LOSS_EXAMPLES))
            known = known._replace(own=sample, optimizer_state=state.optimizer)
        striker = adversary.Adversary(
            attack,
            self.task.net,
            self.layout,
            settings.assumed_f if "f" in attack.needs or attack.component.init else 0,
            settings.server_lr,
            self.guard if probes else None,
            settings.server.optimizer if measures else None,
        )
        attack_state = made(state.attack, lambda: striker.initial_state(updates, known), self.task.at_home)
        return striker.strike(updates, known._replace(state=attack_state))

    def read(self, spare: int = 0) -> None:
        """Move finished rounds into `history`, waiting for the device if need be.

        Args:
            spare: Newest rounds to leave unread, so that the device has work while the host waits.
        """
        for unread, measured in self._unread:
            if self.divergence or not len(self.history) < unread["round"] <= self.state.round - spare:
                continue
            record = {name: _plain(np.asarray(value)) for name, value in (unread | measured).items()}
            faults = [fault for check, fault in HEALTH.items() if not record.pop(check, True)]
            record |= {name: round(record[name], 6) for name in SHARES if name in record}
            record["attackers"] = sum(record["malicious"])
            if faults:
                self.divergence = f"{faults[0]} in round {record['round']}"
                record = {name: value for name, value in record.items() if name not in measured}
            self.history.append(record)
        self._unread = [pair for pair in self._unread if pair[0]["round"] > len(self.history)]
