site_name: vgcn
use_directory_urls: false # So that the site also opens from a folder.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions: [pymdownx.superfences, pymdownx.highlight]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/docstrings.py]
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            inherited_members: true
            members: false # Each class lists its public members in docs/api.md.
            docstring_section_style: list
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
nav:
  - Overview: index.md
  - install.md
  - Guides: [annotate.md, photos.md, slide.md, scene.md, objects.md, pyg.md]
  - concepts.md
  - Your data: [data.md, annotations.md, images.md]
  - Training: [scores.md, regions.md, backbones.md, models.md]
  - At scale: [large.md, maps.md, video.md, machines.md]
  - Reference: [commands.md, api.md, graphs.md, methods.md, formats.md]
  - Evidence: [accuracy.md, performance.md, paper.md, reproduce.md]
  - architecture.md
