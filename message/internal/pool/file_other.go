//go:build !linux

package pool

import "errors"

// Supported reports false: sealed memory files need Linux.
func Supported() bool { return false }

func create(int) (*buffer, error)     { return nil, errors.ErrUnsupported }
func adopt(int, int) (*buffer, error) { return nil, errors.ErrUnsupported }
