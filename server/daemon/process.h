/* The settings of the process itself: signals, standard descriptors, limits and malloc. */
#pragma once

/* Before any thread starts or any file is opened. */
void process_prepare(void);
