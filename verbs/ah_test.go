//go:build linux

package verbs_test

import (
	"encoding/hex"
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/ringlane/ringlane/verbs"
)

func gid(s string) verbs.GID { return netip.MustParseAddr(s).As16() }

var (
	zeros    = strings.Repeat("00", 20)
	fromIPv4 = verbs.GRH{Src: gid("192.168.0.1"), Dst: gid("192.168.0.199"), HopLimit: 64, RoCEv2: true}
	headers  = map[string]verbs.GRH{
		zeros + "450000730000400040110000c0a80001c0a800c7": fromIPv4, // no checksum, as on Soft-RoCE's loopback
		// A card leaves what an earlier IPv6 datagram put in the first half.
		"60" + zeros[2:] + "45000073000040004011b861c0a80001c0a800c7": fromIPv4,
		// The source has 0x45 where an IPv4 header would start.
		"6ab12345002011fe" + "fd000000000000000000000045000001" + "fd000000000000000000000000000002": {
			Src: gid("fd00::4500:1"), Dst: gid("fd00::2"), TrafficClass: 0xab, FlowLabel: 0x12345, HopLimit: 0xfe, RoCEv2: true,
		},
		"6000000000201b01" + "fe800000000000000000000000000001" + "ff120000000000000000000000000002": {
			Src: gid("fe80::1"), Dst: gid("ff12::2"), HopLimit: 1,
		},
		zeros + zeros: {},
		"60" + zeros:  {},
	}
)

func TestParseGRH(t *testing.T) {
	for text, want := range headers {
		buf, _ := hex.DecodeString(text)
		if got, err := verbs.ParseGRH(buf); got != want || errors.Is(err, verbs.ErrInvalid) != (want == verbs.GRH{}) {
			t.Errorf("%s: got %+v, %v; want %+v", text, got, err, want)
		}
	}
}

func FuzzParseGRH(f *testing.F) {
	for text := range headers {
		buf, _ := hex.DecodeString(text)
		f.Add(buf)
	}
	f.Fuzz(func(t *testing.T, buf []byte) {
		h, err := verbs.ParseGRH(buf)
		if err != nil {
			return
		}
		if alone, _ := verbs.ParseGRH(buf[:verbs.GRHSize]); alone != h {
			t.Errorf("the payload changed the header from %+v to %+v", alone, h)
		}
	})
}
