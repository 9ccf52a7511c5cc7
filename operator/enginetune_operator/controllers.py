"""The operator's controllers, one for each kind of resource."""

import asyncio
import functools
from collections import ChainMap

from prometheus_client import CollectorRegistry

from enginetune_operator.engines.labeller import reconcile_labels
from enginetune_operator.engines.survey import Survey
from enginetune_operator.kube.client import Client
from enginetune_operator.kube.controller import Controller
from enginetune_operator.metrics.timing import timed
from enginetune_operator.settings import Settings
from enginetune_operator.tunedmodel.reconciler import ModelReconciler
from enginetune_operator.tuningjob.observer import Observer
from enginetune_operator.tuningjob.reconciler import JobReconciler

_JOB_WORKERS = 16


class Controllers:
    """The controllers of TuningJobs, TunedModels and Engines' labels, with the client that they share."""

    def __init__(self, settings: Settings, metrics: CollectorRegistry) -> None:
        self.settings = settings
        self.client = Client()
        self.observer = Observer(self.client, settings.policy)
        reconciler = JobReconciler(self.client, self.observer, settings)
        self.jobs = Controller("TuningJob", timed(reconciler.reconcile, metrics), _JOB_WORKERS)
        self.engines = Controller("Engines of", functools.partial(reconcile_labels, self.client, settings.prices))
        self.survey = Survey(self.client, settings.prices, self.engines.queue.add)
        self.surveys = Controller("Listed Engines of", self.survey.reconcile)
        self.tuned = ModelReconciler(self.client, settings)
        self.models = Controller("TunedModel", self.tuned.reconcile)
        self._all = (self.jobs, self.engines, self.surveys, self.models)
        self.busy_since = ChainMap(*(each.busy_since for each in self._all))

    async def run(self) -> None:
        try:
            await asyncio.gather(*(each.run() for each in self._all))
        finally:
            await self.observer.close()
            await self.client.close()
