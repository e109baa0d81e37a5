//go:build !race

package transfer

func crossStream() {}
