"""`ray start`, without the API server, which would ask cloud metadata addresses where it is running."""

from ray.scripts.scripts import main

from tfagents_lite.system import private

with private.ray_without_api_server():
    main()
