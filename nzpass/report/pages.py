"""Fills the templates beside this file. Everything that goes into one is escaped."""

from pathlib import Path
from typing import Any

import jinja2


def render(name: str, **values: Any) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return environment.get_template(name).render(values)
