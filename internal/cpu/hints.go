//go:build amd64 || arm64

package cpu

import "sync/atomic"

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

// Claim is [PrefetchWrite] for three lines in one call: that of some data, that of the cursor which
// will announce it, and one that will be written later.
//
//go:noescape
func Claim(data *byte, cursor *atomic.Uint64, later *byte)
