package kernel

// This file adds to the first release's package kernel the names that today's model mentions.
// The release never uses them.

type Pinning struct {
	PageSize int
	MayShare bool
}
