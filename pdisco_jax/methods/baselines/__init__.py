"""The methods that the papers compare with. Only a config or a model that names one imports it."""
