//go:build linux && (amd64 || arm64)

package mlx5

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/units"
	"github.com/ringlane/ringlane/internal/uverbs"
	"github.com/ringlane/ringlane/verbs/provider"
)

const (
	abiVersion   = 1
	blueFlameEnv = "RINGLANE_MLX5_BLUEFLAME"
)

type context struct {
	*uverbs.Context
	limits    abi.MLX5AllocUcontextResp
	atomics   bool
	doorbells doorbells
	records   recordPool
	qps       qpTable
}

// Open opens an mlx5 device.
func Open(d provider.Device) (provider.Context, error) {
	if d.ABI != abiVersion {
		return nil, fmt.Errorf("mlx5: the kernel driver has ABI version %d, not %d: %w", d.ABI, abiVersion, errors.ErrUnsupported)
	}
	var blueFlame bool
	err := units.Env(&blueFlame, blueFlameEnv, units.ParseBool)
	if err != nil {
		return nil, invalid("%v", err)
	}
	req := abi.MLX5AllocUcontextReqV2{
		// The kernel checks the two counts, though it ignores them with DYN_UAR.
		TotalNumBfregs: 16, NumLowLatencyBfregs: 4,
		MaxCQEVersion: 1,
		LibCaps:       abi.MLX5_LIB_CAP_4K_UAR | abi.MLX5_LIB_CAP_DYN_UAR,
	}
	c := new(context)
	if c.Context, err = uverbs.Open(d, uverbs.Driver{Req: abi.Bytes(&req), Resp: abi.Bytes(&c.limits)}); err != nil {
		if errors.Is(err, syscall.EINVAL) {
			err = fmt.Errorf("mlx5: the kernel driver does not take this provider's request: %w: %w", errors.ErrUnsupported, err)
		}
		return nil, err
	}
	if err := c.start(blueFlame); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

func (c *context) start(blueFlame bool) error {
	switch {
	case c.limits.TotBfregs != 0:
		return fmt.Errorf("mlx5: the kernel cannot allocate doorbell pages on demand: %w (use Linux 5.10 or later)", errors.ErrUnsupported)
	case c.limits.CQEVersion != 1:
		return fmt.Errorf("mlx5: the card has completion format %d, not 1: %w (use a ConnectX-4 or later)", c.limits.CQEVersion, errors.ErrUnsupported)
	}
	attr, err := c.QueryDevice()
	if err != nil {
		return err
	}
	c.atomics = attr.Atomics
	return c.doorbells.open(c.File, &c.limits, blueFlame)
}

func (c *context) Close() error {
	return errors.Join(c.Context.Close(), c.doorbells.unmap())
}

type pd struct {
	*uverbs.PD
	ctx *context
}

func (c *context) AllocPD() (provider.PD, error) {
	var resp abi.MLX5AllocPDResp // unused, but the kernel insists on writing it
	p, err := c.NewPD(uverbs.Driver{Resp: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	return &pd{p, c}, nil
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("mlx5: %w: %s", provider.ErrInvalid, fmt.Sprintf(format, args...))
}
