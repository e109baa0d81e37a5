package transfer

import (
	"runtime/debug"
	"sync/atomic"
	"unsafe"
)

// writable reports whether this process may write to b, without changing it.
// A peer's write to a read-only mapping would otherwise crash the process.
func writable(b []byte) (ok bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { ok = recover() == nil }()
	touch(&b[0])
	touch(&b[len(b)-1])
	return true
}

// touch rewrites the aligned word around a byte, which is in the same page.
//
//go:norace
//go:nocheckptr
func touch(p *byte) {
	atomic.AddUint32((*uint32)(unsafe.Add(unsafe.Pointer(p), -int(uintptr(unsafe.Pointer(p))%4))), 0)
}
