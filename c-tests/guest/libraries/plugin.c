/* A library for dlopen, which calls the program back while the loader holds its lock. */
void plugin_loads(void);
void plugin_unloads(void);

__attribute__((constructor)) static void load(void)
{
	plugin_loads();
}

__attribute__((destructor)) static void unload(void)
{
	plugin_unloads();
}
