//go:build linux && !amd64 && !arm64

package mlx5

import (
	"errors"
	"fmt"
	"runtime"

	"github.com/ringlane/ringlane/verbs/provider"
)

// Open fails: doorbells need barriers, which exist for amd64 and arm64 only.
func Open(provider.Device) (provider.Context, error) {
	return nil, fmt.Errorf("mlx5: %w on %s (use amd64 or arm64)", errors.ErrUnsupported, runtime.GOARCH)
}
