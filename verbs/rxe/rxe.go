//go:build linux

// Package rxe is the provider for Soft-RoCE, the kernel's software device for
// any Ethernet card. Package verbs chooses it by itself, so applications do not import it.
//
// The kernel allocates each queue and this package maps it: one mapping for a
// CQ or SRQ, and two for a QP. Receives and polls make no system call. A batch
// of sends makes one, which is the doorbell, and so does arming a CQ.
package rxe

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/internal/uverbs"
	"github.com/ringlane/ringlane/verbs/provider"
)

const abiVersion = 2

type context struct{ *uverbs.Context }

// Open opens a Soft-RoCE device.
func Open(d provider.Device) (provider.Context, error) {
	if d.ABI != abiVersion {
		return nil, fmt.Errorf("rxe: the kernel driver has ABI version %d, not %d: %w", d.ABI, abiVersion, errors.ErrUnsupported)
	}
	c, err := uverbs.Open(d, uverbs.Driver{})
	if err != nil {
		return nil, err
	}
	return context{c}, nil
}

type pd struct {
	*uverbs.PD
	file kernel.Verbs
}

func (c context) AllocPD() (provider.PD, error) {
	p, err := c.NewPD(uverbs.Driver{})
	if err != nil {
		return nil, err
	}
	return &pd{p, c.File}, nil
}

func (p *pd) CreateAH(cfg provider.AHConfig, av *provider.AV) (io.Closer, error) {
	var resp abi.RXECreateAHResp
	ah, err := p.NewAH(cfg.Attr, uverbs.Driver{Resp: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	if resp.AHNum == 0 {
		return nil, errors.Join(fmt.Errorf("rxe: address handles need Linux 5.16 or later: %w", errors.ErrUnsupported), ah.Close())
	}
	binary.NativeEndian.PutUint32(av.Data[:], resp.AHNum)
	return ah, nil
}
