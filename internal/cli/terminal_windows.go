package cli

import "golang.org/x/sys/windows"

// enableEscapes reports whether a terminal acts on escape sequences. A console must be asked to.
func enableEscapes(fd int) bool {
	var mode uint32
	console := windows.Handle(fd)
	return windows.GetConsoleMode(console, &mode) == nil && windows.SetConsoleMode(console, mode|windows.ENABLE_VIRTUAL_TERMINAL_PROCESSING) == nil
}
