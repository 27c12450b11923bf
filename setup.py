"""Packaging: every fact comes from settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]
extras = {key.partition("_")[0]: value.split() for key, value in settings.items() if key.endswith("_requirements")}

setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=settings["author"],
    license=settings["license"],
    keywords=settings["keywords"].split(),
    python_requires=">=" + settings["min_python"],
    packages=find_packages(include=["vocnb", "vocnb.*"]),
    package_data={"vocnb": ["py.typed", "demo_corpus/*", "demo_corpus/wavs/*", "voices/*", "pages/*", "vocoders/*/*"]},
    install_requires=settings["requirements"].split(),
    extras_require=extras | {"dev": sorted(set().union(*extras.values()))},
    entry_points={"console_scripts": settings["console_scripts"].split(), "nbdev": ["vocnb=vocnb._modidx:d"]},
)
