//go:build linux

package sa_test

import (
	"bytes"
	"encoding"
	"errors"
	"reflect"
	"testing"

	"github.com/ringlane/ringlane/cm/sa"
	"github.com/ringlane/ringlane/internal/testing/clayout"
)

func marshal(t testing.TB, v encoding.BinaryMarshaler) []byte {
	t.Helper()
	b, err := v.MarshalBinary()
	if err != nil {
		t.Fatal(err)
	}
	return b
}

func unmarshal(t testing.TB, b []byte, v encoding.BinaryUnmarshaler) {
	t.Helper()
	if err := v.UnmarshalBinary(b); err != nil {
		t.Fatal(err)
	}
}

func sameBytes(t *testing.T, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Errorf("bytes differ:\n got %x\nwant %x", got, want)
	}
}

func TestWireFormsAgainstCHeaders(t *testing.T) {
	c := clayout.Load(t)
	const transaction = 0x1122334455667788

	t.Run("request", func(t *testing.T) {
		sameBytes(t, marshal(t, sa.Message{
			Method: sa.MethodGet, Attribute: sa.AttrPathRecord, TransactionID: transaction, Modifier: 0xa1a2a3a4,
			SMKey: 1, Mask: uint64(sa.PathDGID | sa.PathSGID | sa.PathNumPaths), Data: marshal(t, clayout.Path(0)),
		}), c["sa-get"])
	})

	t.Run("six paths", func(t *testing.T) {
		var table sa.Message
		unmarshal(t, c["sa-table"], &table)
		sameBytes(t, marshal(t, table), c["sa-table"])

		client, _ := newClient(t, sa.Config{}, func(sa.Endpoint, sa.Message) []sa.Message { return []sa.Message{table} })
		paths, err := client.Paths(t.Context(), sa.PathRecord{}, 0)
		if err != nil || len(paths) != 6 {
			t.Fatalf("got %d paths, %v", len(paths), err)
		}
		for i, path := range paths {
			if path != clayout.Path(i) {
				t.Errorf("path %d:\n got %+v\nwant %+v", i, path, clayout.Path(i))
			}
		}
		if got := paths[0].Rate.Mbps(); got != 100_000 {
			t.Errorf("IBV_RATE_100_GBPS is %d Mb/s", got)
		}
	})

	t.Run("redirect", func(t *testing.T) {
		var message sa.Message
		var info sa.ClassPortInfo
		unmarshal(t, c["sa-redirect"], &message)
		unmarshal(t, message.Data, &info)
		want := sa.ClassPortInfo{
			BaseVersion: 1, ClassVersion: 2, CapabilityMask: 0x2602, CapabilityMask2: 0x4abcdef, ResponseTime: 0x13,
			Redirect: sa.Endpoint{
				GID: clayout.GID(1), TrafficClass: 0x81, SL: 0xa, FlowLabel: 0x92345,
				LID: 0x1234, PKey: 0x8001, QPN: 0x856789, QKey: sa.GeneralServicesQKey,
			},
			Trap: sa.Endpoint{
				GID: clayout.GID(2), TrafficClass: 0x82, SL: 0xb, FlowLabel: 0xa3456,
				LID: 0x2345, PKey: 0x8002, QPN: 0x96789a, QKey: 0x01020304,
			},
			TrapHopLimit: 0xc3,
		}
		if info != want {
			t.Errorf("\n got %+v\nwant %+v", info, want)
		}
		sameBytes(t, marshal(t, sa.Message{
			Method: sa.MethodGetResp, Attribute: sa.AttrClassPortInfo, Status: sa.StatusRedirect,
			TransactionID: transaction, Data: marshal(t, want),
		}), c["sa-redirect"])
	})

	t.Run("constants", func(t *testing.T) {
		var methods, attributes []byte
		for _, m := range []sa.Method{
			sa.MethodGet, sa.MethodSet, sa.MethodReport, sa.MethodGetTable, sa.MethodGetTraceTable, sa.MethodGetMulti,
			sa.MethodDelete, sa.MethodGetResp, sa.MethodReportResp, sa.MethodGetTableResp, sa.MethodGetMultiResp, sa.MethodDeleteResp,
		} {
			methods = append(methods, byte(m))
		}
		for _, a := range []sa.Attribute{
			sa.AttrClassPortInfo, sa.AttrNotice, sa.AttrInformInfo, sa.AttrNodeRecord, sa.AttrPortInfoRecord, sa.AttrSLToVLRecord,
			sa.AttrSwitchInfoRecord, sa.AttrLinearForwardingRecord, sa.AttrRandomForwardingRecord, sa.AttrMulticastForwardingRecord,
			sa.AttrSMInfoRecord, sa.AttrLinkSpeedWidthRecord, sa.AttrLinkRecord, sa.AttrGUIDInfoRecord, sa.AttrServiceRecord,
			sa.AttrPKeyTableRecord, sa.AttrPathRecord, sa.AttrVLArbitrationRecord, sa.AttrMCMemberRecord, sa.AttrTraceRecord,
			sa.AttrMultiPathRecord, sa.AttrServiceAssociationRecord, sa.AttrInformInfoRecord,
		} {
			attributes = append(attributes, byte(a))
		}
		sameBytes(t, methods, c["sa-methods"])
		sameBytes(t, attributes, c["sa-attributes"])
	})
}

func TestWideValuesAreRefused(t *testing.T) {
	for _, v := range []encoding.BinaryMarshaler{
		sa.PathRecord{FlowLabel: 1 << 20}, sa.PathRecord{NumPaths: 128}, sa.PathRecord{QoSClass: 1 << 12},
		sa.PathRecord{SL: 16}, sa.PathRecord{MTU: 64}, sa.PathRecord{Rate: 64}, sa.PathRecord{PacketLifetime: 64},
		sa.PathRecord{MTUSelector: 4}, sa.PathRecord{RateSelector: 4}, sa.PathRecord{PacketLifetimeSelector: 4},
		sa.ClassPortInfo{CapabilityMask2: 1 << 27}, sa.ClassPortInfo{ResponseTime: 32},
		sa.ClassPortInfo{Redirect: sa.Endpoint{QPN: 1 << 24}}, sa.ClassPortInfo{Trap: sa.Endpoint{SL: 16}},
		sa.Message{Method: sa.MethodGet, Data: make([]byte, 201)}, sa.Message{RecordSize: 60}, sa.Message{RecordSize: -8},
	} {
		if _, err := v.MarshalBinary(); !errors.Is(err, sa.ErrRange) {
			t.Errorf("%+v: got %v", v, err)
		}
	}
}

// fuzzRoundTrip checks that whatever decodes can be encoded, and decodes the same again.
func fuzzRoundTrip[T encoding.BinaryMarshaler, P interface {
	*T
	encoding.BinaryUnmarshaler
}](f *testing.F, seed T) {
	f.Add(marshal(f, seed))
	f.Add(bytes.Repeat([]byte{0xff}, 256))
	f.Add([]byte{1, 3})
	f.Fuzz(func(t *testing.T, b []byte) {
		var first, second T
		if err := P(&first).UnmarshalBinary(b); err != nil {
			if !errors.Is(err, sa.ErrMalformed) {
				t.Fatal(err)
			}
			return
		}
		unmarshal(t, marshal(t, first), P(&second))
		if !reflect.DeepEqual(first, second) {
			t.Fatalf("%+v became %+v", first, second)
		}
	})
}

func FuzzPathRecord(f *testing.F)    { fuzzRoundTrip(f, clayout.Path(1)) }
func FuzzClassPortInfo(f *testing.F) { fuzzRoundTrip(f, sa.ClassPortInfo{BaseVersion: 1}) }

func FuzzMessage(f *testing.F) {
	f.Add(marshal(f, sa.Message{Method: sa.MethodGetTableResp, RecordSize: 64, Data: make([]byte, 128)}))
	f.Add([]byte{1, 3, 2})
	f.Fuzz(func(t *testing.T, b []byte) {
		var m sa.Message
		if m.UnmarshalBinary(b) != nil {
			return
		}
		records, err := m.Records()
		if err == nil && m.RecordSize > 0 && !bytes.Equal(bytes.TrimRight(bytes.Join(records, nil), "\x00"), bytes.TrimRight(b[56:], "\x00")) {
			t.Fatal("the records do not add up to the table")
		}
	})
}

func TestPaddedTables(t *testing.T) {
	const cutShort = -1
	for _, c := range []struct{ used, size, want int }{
		{128, 128, 2}, {128, 136, 2}, {64, 200, 1}, {256, 300, 4}, {130, 136, cutShort}, {192, 200, cutShort},
	} {
		data := append(bytes.Repeat([]byte{1}, c.used), make([]byte, c.size-c.used)...)
		records, err := sa.Message{RecordSize: 64, Data: data}.Records()
		if (err != nil) != (c.want == cutShort) || len(records) != max(c.want, 0) {
			t.Errorf("%d bytes in %d: %d records, %v", c.used, c.size, len(records), err)
		}
	}
}
