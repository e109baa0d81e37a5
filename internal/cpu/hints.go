//go:build amd64 || arm64

package cpu

// Relax tells the processor that the caller is in a polling loop.
func Relax()

// Prefetch starts loading the cache line at p.
//
//go:noescape
func Prefetch(p *byte)

// PrefetchWrite starts taking ownership of the cache line at p.
//
//go:noescape
func PrefetchWrite(p *byte)
