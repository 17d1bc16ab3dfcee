# Installs the Python module where no wheel does, with the record by which pytest finds its plug-in.
set(modules lib/python3/dist-packages)
install(DIRECTORY src/python/ferrule DESTINATION ${modules} PATTERN __pycache__ EXCLUDE)

set(record "${PROJECT_BINARY_DIR}/ferrule-${PROJECT_VERSION}.dist-info")
file(WRITE "${record}/METADATA" "Metadata-Version: 2.1\nName: ferrule\nVersion: ${PROJECT_VERSION}\n")
file(WRITE "${record}/entry_points.txt" "[pytest11]\nferrule.pytest_plugin = ferrule.pytest_plugin\n")
install(DIRECTORY "${record}" DESTINATION ${modules})
