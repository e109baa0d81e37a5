//go:build linux && !amd64

package cpu

func coreRegister() (core int, ok bool) { return 0, false }
