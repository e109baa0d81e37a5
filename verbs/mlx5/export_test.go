//go:build linux && (amd64 || arm64)

package mlx5

// Bytes of the encoders' and the decoder's tables, for a test to break.
var (
	ReadOpcode    = &opcodes[4]
	Rate40        = &rates[7]
	FlushedStatus = (*uint8)(&statuses[0x05])
)
