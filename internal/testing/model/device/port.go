//go:build linux

package device

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
)

// Limits, chosen to resemble a ConnectX-5.
const (
	maxQueueSize   = 1 << 15 // blocks of a send queue, entries of a receive queue
	maxCQSize      = 1 << 22
	maxSendWQE     = 1024 // bytes
	maxReceiveWQE  = 512
	maxSGE         = 30
	maxReadAtomic  = 16
	maxMessage     = 1 << 30
	portNumber     = 1
	portMTU        = 5 // the code for 4096 bytes
	gidTableLength = 256
	defaultPKey    = 0xffff
	multicastQPN   = 0xffffff
	loopbackIndex  = 1 // of the network interface
)

func mtuBytes(code uint8) uint64 { return 128 << code }

var portMAC = [6]byte{2, 0, 0, 0, 0, 1}

func addrOfGID(raw [16]byte) netip.Addr { return netip.AddrFrom16(raw).Unmap() }

// macOf returns the Ethernet address that frames for addr must carry.
func macOf(addr netip.Addr) [6]byte {
	b := addr.As16()
	switch {
	case !addr.IsMulticast():
		return portMAC
	case addr.Is4():
		return [6]byte{0x01, 0x00, 0x5e, b[13] & 0x7f, b[14], b[15]}
	}
	return [6]byte{0x33, 0x33, b[12], b[13], b[14], b[15]}
}

// checkRoute applies the checks of rdma_check_ah_attr and ib_resolve_eth_dmac (core/verbs.c).
func (c *card) checkRoute(port, global, sourceIndex uint8, destination [16]byte) error {
	source, ok := c.gidAt(sourceIndex)
	to := addrOfGID(destination)
	switch {
	case port != portNumber:
		return refuse(unix.EINVAL, "no port %d", port)
	case global == 0:
		return refuse(unix.EINVAL, "RoCE needs a global route")
	case !ok:
		return refuse(unix.ENODATA, "GID %d is empty", sourceIndex)
	case source.foreign():
		return refuse(unix.ENODEV, "GID %d belongs to another network namespace", sourceIndex)
	case source.addr.Is4() != to.Is4():
		return refuse(unix.EINVAL, "%v and %v are of different families", source.addr, to)
	case !to.IsMulticast() && c.dev.cardWith(to) == nil:
		return refuse(unix.ENETUNREACH, "no route to %v", to)
	}
	return nil
}

func (c *card) queryDevice(abi.QueryDevice) (abi.QueryDeviceResp, error) {
	const atomicHCA = 1
	return abi.QueryDeviceResp{
		FWVer: 16<<32 | 35<<16, NodeGUID: c.wireGUID(), SysImageGUID: c.wireGUID(),
		VendorID: 0x02c9, VendorPartID: 0x1017,
		DeviceCapFlags: abi.IB_UVERBS_DEVICE_PORT_ACTIVE_EVENT | abi.IB_UVERBS_DEVICE_SYS_IMAGE_GUID |
			abi.IB_UVERBS_DEVICE_RC_RNR_NAK_GEN,
		MaxMRSize: 1<<64 - 1, PageSizeCap: ^uint64(0xfff),
		MaxPD: 1 << 23, MaxMR: 1 << 24, MaxAH: 1<<31 - 1,
		MaxCQ: 1 << 24, MaxCQE: maxCQSize - 1,
		MaxQP: 1 << 17, MaxQPWR: maxQueueSize, MaxSGE: maxSGE, MaxSGERD: maxSGE,
		MaxSRQ: 1 << 23, MaxSRQWR: maxQueueSize - 1, MaxSRQSGE: maxReceiveWQE/segmentSize - 1,
		MaxQPRDAtom: maxReadAtomic, MaxQPInitRDAtom: maxReadAtomic, MaxResRDAtom: maxReadAtomic << 17,
		AtomicCap:   atomicHCA,
		MaxMcastGrp: 1 << 21, MaxMcastQPAttach: 240, MaxTotalMcastQPAttach: 240 << 21,
		MaxPkeys: 1, LocalCaAckDelay: 16, PhysPortCnt: 1,
	}, nil
}

func (c *card) queryDeviceEx(abi.ExQueryDevice) (abi.ExQueryDeviceResp, error) {
	base, err := c.queryDevice(abi.QueryDevice{})
	resp := abi.ExQueryDeviceResp{Base: base, DeviceCapFlagsEx: uint64(base.DeviceCapFlags)}
	resp.ResponseLength = uint32(len(abi.Bytes(&resp)))
	return resp, err
}

func (c *card) queryPort(req abi.QueryPort) (abi.QueryPortResp, error) {
	if req.PortNum != portNumber {
		return abi.QueryPortResp{}, refuse(unix.EINVAL, "no port %d", req.PortNum)
	}
	const down, active, disabled, linkUp, infiniBand, ethernet, width4X, speedEDR = 1, 4, 3, 5, 1, 2, 2, 32
	state, physical := uint8(active), uint8(linkUp)
	if c.down {
		state, physical = down, disabled
	}
	layer := uint8(ethernet)
	if c.InfiniBand {
		layer = infiniBand
	}
	return abi.QueryPortResp{
		PortCapFlags: abi.IB_UVERBS_PCF_CM_SUP | abi.IB_UVERBS_PCF_IP_BASED_GIDS,
		Flags:        abi.IB_UVERBS_QPF_GRH_REQUIRED,
		State:        state, PhysState: physical, LinkLayer: layer, ActiveWidth: width4X, ActiveSpeed: speedEDR,
		MaxMTU: portMTU, ActiveMTU: portMTU, MaxMsgSz: maxMessage,
		GIDTblLen: gidTableLength, PkeyTblLen: 1,
	}, nil
}
