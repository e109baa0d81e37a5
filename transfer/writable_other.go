//go:build !linux

package transfer

import "runtime/debug"

// writable reports whether this process may write to a byte, by storing its own value.
// A peer's write to a read-only mapping would otherwise crash the process.
func writable(p *byte) (ok bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { ok = recover() == nil }()
	store(p, *p)
	return true
}

//go:noinline
//go:norace
func store(p *byte, value byte) { *p = value }
