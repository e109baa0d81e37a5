//go:build !linux

package inspect

import (
	"errors"
	"io"
)

// Serve needs Linux.
func Serve(func(io.Writer) error) (io.Closer, error) { return nil, errors.ErrUnsupported }
