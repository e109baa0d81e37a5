//go:build !amd64 && !arm64

package cpu

import "sync/atomic"

// Relax does nothing on this architecture.
func Relax() {}

// Prefetch does nothing on this architecture.
func Prefetch(*byte) {}

// PrefetchWrite does nothing on this architecture.
func PrefetchWrite(*byte) {}

// Claim does nothing on this architecture.
func Claim(*byte, *atomic.Uint64, *byte) {}
