//go:build linux && (amd64 || arm64)

package mlx5

import (
	"io"
	"math/rand/v2"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/uverbs"
	"github.com/ringlane/ringlane/verbs/provider"
)

// An address vector travels in every UD send. These are the offsets of its fields.
const (
	avQKey         = 0
	avQPN          = 8  // with avExtended
	avRateSL       = 12 // rate<<4 | service level; on RoCE, priority<<1
	avPathBits     = 13 // InfiniBand
	avDLID         = 14 // on RoCE v2, the UDP source port
	avMAC          = 20 // RoCE
	avTrafficClass = 26
	avHopLimit     = 27
	avRoute        = 28 // avHasGRH | source GID index<<20 | flow label
	avDGID         = 32
	avSize         = 48

	avExtended = 1 << 31 // the vector has all 48 bytes
	avHasGRH   = 1 << 30 // InfiniBand; RoCE always has one
)

// rates maps InfiniBand's static rates to the card's. It knows only the nine
// oldest, so a newer one takes the next faster, or no limit (0).
var rates = [256]uint8{
	2: 7, 3: 8, 4: 9, 5: 10, 6: 11, 7: 12, 8: 13, 9: 14, 10: 15, // 2.5, 10, 30, 5, 20, 40, 60, 80 and 120 Gb/s
	11: 11, 12: 13, 13: 15, 15: 9, 16: 15, 19: 9, 20: 13, // 14, 56, 112, 25, 100, 28 and 50 Gb/s
}

// localAH is an address handle that the kernel does not know of.
type localAH struct{}

func (localAH) Close() error { return nil }

func (p *pd) CreateAH(cfg provider.AHConfig, av *provider.AV) (io.Closer, error) {
	a, v := &cfg.Attr, &av.Data
	*v = [avSize]byte{avRateSL: rates[a.StaticRate] << 4}
	flow := a.FlowLabel & 0xfffff
	if a.Global {
		route := uint32(a.SGIDIndex)<<20 | flow
		if cfg.LinkLayer == provider.InfiniBand {
			route |= avHasGRH
		}
		be.PutUint32(v[avRoute:], route)
		v[avTrafficClass], v[avHopLimit] = a.TrafficClass, a.HopLimit
		copy(v[avDGID:], a.DGID[:])
	}
	if cfg.LinkLayer == provider.InfiniBand {
		v[avRateSL] |= a.SL & 0xf
		v[avPathBits] = a.PathBits & 0x7f
		be.PutUint16(v[avDLID:], a.DLID)
		return localAH{}, nil
	}

	v[avRateSL] |= a.SL & 7 << 1
	if cfg.GIDType == provider.GIDTypeRoCEv2 {
		be.PutUint16(v[avDLID:], sourcePort(flow))
	}
	var resp abi.MLX5CreateAHResp // the kernel finds the next hop's MAC address
	ah, err := p.NewAH(*a, uverbs.Driver{Resp: abi.Bytes(&resp)})
	copy(v[avMAC:], resp.DMAC[:])
	return ah, err
}

// sourcePort folds a flow label into a UDP port, by which switches choose a
// path. Without a label the port is random, to spread flows over the paths.
func sourcePort(flow uint32) uint16 {
	if flow == 0 {
		flow = rand.Uint32N(1 << 14)
	}
	return 0xc000 | uint16(flow&0x3fff^flow>>14)
}

func putAddress(v *[avSize]byte, dest *provider.Dest) {
	*v = dest.AV.Data
	be.PutUint32(v[avQKey:], dest.QKey)
	be.PutUint32(v[avQPN:], dest.QPN&0xffffff|avExtended)
}
