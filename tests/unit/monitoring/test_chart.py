import json
import subprocess
from pathlib import Path

import pytest
import yaml

from enginetune_operator.settings import Settings
from tests.prometheus import promtool
from tests.s3 import program

CHART = Path(__file__).parents[3] / "charts/enginetune"
ON = {"enabled": True}


def rendered(*flags, **values):
    command = [program("helm", "kubernetes-helm from conda-forge"), "template", "enginetune", CHART, "--values", "-"]
    command += ["--kubeconfig=/dev/null", "--kube-version=1.34.0", *flags]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(done.stdout) if each}


@pytest.mark.parametrize(
    ("value", "kinds"),
    [
        ("serviceMonitor", {"Service", "ServiceMonitor", "PodMonitor"}),
        ("podMonitor", {"PodMonitor"}),
        ("alerts", {"PrometheusRule"}),
        ("dashboard", {"ConfigMap"}),
    ],
)
def test_each_part_has_its_own_value(value, kinds):
    assert {kind for kind, _ in rendered(monitoring={value: ON}).keys() - rendered().keys()} == kinds


def test_annotations_reach_all_pods_beside_those_of_the_values():
    def annotations(**values):
        own = {"annotations": {"team": "a"}}
        objects = rendered(tuner={"all": {"podTemplate": {"metadata": own}}}, **values)
        settings = Settings.model_validate(yaml.safe_load(objects["ConfigMap", "enginetune"]["data"]["settings.yaml"]))
        operator = objects["Deployment", "enginetune-operator"]["spec"]["template"]["metadata"]["annotations"]
        return operator.get("prometheus.io/port"), settings.pods.all.pod_template.metadata.annotations

    scrape = {"prometheus.io/scrape": "true", "prometheus.io/port": "9090"}
    assert annotations() == (None, {"team": "a"})
    assert annotations(monitoring={"annotations": ON}) == ("8080", {"team": "a"} | scrape)


def test_alerts_can_be_left_out_and_labelled(tmp_path):
    alerts = ON | {"disabled": ["EnginetuneJobQueued"], "labels": {"team": "ml"}}
    resource = rendered(monitoring={"alerts": alerts, "labels": {"release": "prom"}})["PrometheusRule", "enginetune"]
    written = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"][0]["rules"]
    assert resource["metadata"]["labels"]["release"] == "prom"
    assert resource["spec"]["groups"][0]["rules"] == [
        rule | {"labels": rule["labels"] | {"team": "ml"}} for rule in written if rule["alert"] != "EnginetuneJobQueued"
    ]
    (tmp_path / "rules.json").write_text(json.dumps(resource["spec"]))
    promtool("check", "rules", tmp_path / "rules.json")


def test_the_pod_monitor_looks_where_jobs_are_served():
    def selector(**values):
        return rendered(monitoring={"podMonitor": ON}, **values)["PodMonitor", "enginetune"]["spec"][
            "namespaceSelector"
        ]

    assert (selector(), selector(watchNamespaces=["a"])) == ({"any": True}, {"matchNames": ["a"]})
