# A start for a deployed copy of the workflow. A checkout reads the config.yaml at its root.
models: vit_t
policies: [none, full]
