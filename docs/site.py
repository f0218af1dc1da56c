"""An MkDocs hook that lays the site out as the repository is, so that the same links work in both."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_PUBLISHED = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/*.md", "configs/**/*.yaml", "experiments/*/*.*"]
_PUBLISHED += ["prunelab/pruning/methods/*.py", "prunelab/pruning/policies/*.py"]  # the manual gives them as examples


def on_files(files: Files, config: MkDocsConfig) -> Files:
    root = Path(config.config_file_path).parent
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = sorted(path.relative_to(root).as_posix() for pattern in _PUBLISHED for path in root.glob(pattern))
    return Files([*theme, *(File(path, str(root), config.site_dir, config.use_directory_urls) for path in paths)])
