"""The deployment's files, as data."""

import json
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
ALERTS = DEPLOY / "prometheus/alerts.yml"
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/tofu.json").read_text(encoding="utf-8"))
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
ALERT_NAMES = {rule["alert"] for rule in RULES if "alert" in rule}


def manifest(kind):
    [found] = (
        document
        for path in (DEPLOY / "kubernetes").glob("*.yaml")
        for document in yaml.safe_load_all(path.read_text())
        if document["kind"] == kind
    )
    return found


def queries(title):
    """A panel's queries by their legends."""
    [panel] = (panel for panel in PANELS if panel["title"] == title)
    return {target["legendFormat"]: target["expr"] for target in panel["targets"]}
